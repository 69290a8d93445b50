"""The command line, short of compiling."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import SUPPORT

from attngen_families.errors import UserError
from attngen_generator import machine
from attngen_generator.build import tools

EXAMPLE = SUPPORT / "example.yaml"


def plan_json(*args):
    return json.loads(gen_kernels("plan", "--json", *args).stdout)


def test_plan_shows_counts_kernels_and_reasons():
    lines = gen_kernels("plan", "--spec", EXAMPLE).stdout.splitlines()
    assert lines[0] == "1,920 variants for SM 90,100 in 92 kernels (prefill 92)."
    assert f"384  no model of ours needs it ({EXAMPLE}:12)" in map(str.strip, lines)
    assert "36  prefill_sm90_hopper_tma_d64_fp16_kv_same_alibi_no_softcapping" in map(str.strip, lines)


def test_plan_as_json_adds_up():
    plan = plan_json("--sm", "90", "--only", "family=prefill")
    kernels = plan["families"]["prefill"]["kernels"]
    assert (plan["version"], plan["kernel_count"]) == (1, len(kernels))
    assert sum(kernel["variants"] for kernel in kernels) == plan["variant_count"]
    assert "prefill_sm90_hopper_tma_d64_fp16_kv_same" in kernels[0]["wider"]


def test_list_options_take_several_words():
    apart = plan_json("--spec", EXAMPLE, "--sm", "80", "86", "--only", "dtype=bf16", "alibi=no")
    assert apart == plan_json("--spec", EXAMPLE, "--sm=80;86", "--only=dtype=bf16", "--only=alibi=no")
    assert (apart["sms"], apart["kernel_count"]) == ([80, 86], 12)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--sm 70", "'70' is not an SM"),
        ("--sm=", "'' is not an SM"),
        ("--sm 90 --spec missing.yaml", "There is no spec file"),
        ("--sm 90 --only headdim=64", "Did you mean 'head_dim'?"),
        ("--sm 90 --only bf16", "Write AXIS=VALUE"),
        ("--sm 90 --only dtype=fp64", "not a value of dtype"),
        ("--sm 90 --only family=prefil", "Did you mean 'prefill'?"),
        ("--sm 90 --only family=prefill kv_dtype=fp8 layout=packed_qkv", "needs the layout q_paged_kv"),
        ("--sm 100 --backend hopper", "--backend hopper has no kernel"),
        ("--sm 90 --generate-only --out /dev/null/x", "Not a directory"),
        ("explain --out nowhere dtype=bf16", "There is no library in nowhere"),
    ],
)
def test_bad_options_get_a_message(args, message):
    result = gen_kernels(*args.split())
    assert result.exit_code == 1 and message in result.stderr


def test_without_sm_it_takes_the_visible_gpus_or_asks(monkeypatch):
    monkeypatch.setattr(machine, "visible_sms", lambda: {75, 89, 90})
    assert plan_json()["sms"] == [89, 90]
    assert plan_json("--spec", EXAMPLE)["sms"] == [90, 100]
    monkeypatch.setattr(machine, "visible_sms", lambda: {75})
    assert "The visible GPU is SM75" in gen_kernels().stderr
    monkeypatch.setattr(machine, "visible_sms", set)
    assert "Name the target with --sm" in gen_kernels().stderr


def test_no_text_of_a_spec_reaches_the_sources(tmp_path):
    def sources(spec, out):
        folder = Path(gen_kernels("--generate-only", "--spec", spec, "--out", tmp_path / out).stdout.strip())
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    odd = tmp_path / "${name} {{ name }}.yaml"
    why = """'*/ "); #error {{ 1/0 }} ${HOME} $(name)'"""
    odd.write_text(EXAMPLE.read_text().replace("no model of ours needs it", why).replace("bf16", "BFloat16"))
    assert sources(odd, "odd") == sources(EXAMPLE, "plain")


@pytest.mark.parametrize(
    ("cgroup", "jobs"),
    [
        ({}, 64),
        ({"memory.max": "max", "cpu.max": "max 100000"}, 64),
        ({"memory.max": 16 << 30}, 16),
        (
            {"memory/memory.limit_in_bytes": 4 << 30, "cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1},
            4,
        ),
        ({"memory.max": 1 << 20}, 1),
        ({"cpu.max": "250000 100000"}, 3),
    ],
)
def test_jobs_fit_the_cores_and_the_memory(tmp_path, monkeypatch, cgroup, jobs):
    for name, content in cgroup.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=100 << 30))
    assert machine.job_count() == jobs


def test_where_nvcc_is_looked_for(tmp_path, monkeypatch):
    def toolkit(folder, release):
        nvcc = tmp_path / folder / "bin/nvcc"
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1'")
        nvcc.chmod(0o755)
        return nvcc

    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setattr(tools, "package_folders", lambda name: [tmp_path / name])
    with pytest.raises(UserError, match=r"There is no nvcc .*pip install '\.\[nvcc\]'"):
        tools.find_nvcc(None, [90])

    home = toolkit("home", "12.4")
    with pytest.raises(UserError, match=r"is CUDA 12\.4, and SM100 needs 12\.8 or later\. Install"):
        tools.find_nvcc(None, [90, 100])

    on_path, wheel = toolkit("path", "12.8"), toolkit("nvidia/cu13", "13.0")
    assert [tools.find_nvcc(None, [sm]).path for sm in (90, 100, 103)] == [home, on_path, wheel]
    assert tools.find_nvcc(wheel, [90]).path == tools.find_nvcc(wheel.parents[1], [90]).path == wheel
    with pytest.raises(UserError, match=r"SM100 needs 12\.8"):
        tools.find_nvcc(home, [100])
    with pytest.raises(UserError, match="not a working nvcc"):
        tools.find_nvcc(tmp_path / "nothing", [90])
