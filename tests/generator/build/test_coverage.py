"""Every variant reaches its planned kernel in the real C++ table, and every kernel is reached. No GPU."""

import os
import random
import re
import subprocess
import sys
from contextlib import nullcontext
from typing import NamedTuple

import pytest
from tests.support.generator_helpers import gen_kernels, manifest_of
from tests.support.paths import ROOT

from attngen_families import regions
from attngen_families.axes import HeadDim
from attngen_families.cards import shared_limit
from attngen_generator.deploy.dispatch import Table
from attngen_generator.plan import selection
from attngen_generator.plan.planner import Plan
from attngen_generator.spec import entries

# Boxes of variants up to this size are tried whole, and larger ones by a sample of this size.
WHOLE_BOX = 20_000
# The full spec has millions of variants, in thousands of boxes.
WHOLE_BOX_OF_FULL = 100

# Parts of the default spec for what `library_dir` does not hold: SM and --only.
SAMPLES = {
    "80": "dtype=fp16 head_dim=64,256 kv_dtype=same,int8",
    # The other families convert no FP8, and so have the same machine code as on SM89.
    "86": "dtype=bf16 head_dim=96,192/128 kv_dtype=same "
    "family=prefill,decode,agenda,append_kv,index_cache,mla_cache,sage_quantize",
    "89": "dtype=bf16 head_dim=128 kv_dtype=same,fp8",
    "90": "dtype=fp16 head_dim=128 kv_dtype=same,fp8",
    "120": "dtype=bf16 head_dim=128,256 kv_dtype=same,nvfp4",
}
FULL_SAMPLE = "dtype=bf16 head_dim=128,320 kv_dtype=fp8,packed_v4 alibi=false softcapping=false rows=16"
FULL_SAMPLE += " dropout=false"


class Built(NamedTuple):
    plan: Plan
    table: Table
    whole_box: int = WHOLE_BOX


def build_sample(sm):
    out, only = ROOT / f"build/out/sample-sm{sm}", SAMPLES[sm].split()
    result = gen_kernels("--sm", sm, "--backend", "portable", "--only", *only, "--out", out)
    assert result.exit_code == 0, result.stderr
    return out


@pytest.fixture(scope="module", params=["whole", "full", *SAMPLES])
def built(request):
    if request.param == "full":
        out, only = ROOT / "build/out/sample-full", FULL_SAMPLE.split()
        result = gen_kernels("--spec", "full", "--sm", "90", "--only", *only, "--out", out)
        assert result.exit_code == 0, result.stderr
        return Built(selection.plan_for("full", ["90"], only, []), Table(out), WHOLE_BOX_OF_FULL)
    if request.param in SAMPLES:
        plan = selection.plan_for("default", [request.param], SAMPLES[request.param].split(), ["portable"])
        return Built(plan, Table(build_sample(request.param)))
    table = Table(request.getfixturevalue("library_dir"))
    kernels = table.manifest["kernels"]
    backends = {
        kernel["backend"] for kernel in kernels if (kernel["family"], kernel["sm"]) == ("prefill", 90)
    }
    spec = "training" if any(kernel["family"] == "backward" for kernel in kernels) else "default"
    return Built(selection.plan_for(spec, list(map(str, table.manifest["sms"])), [], backends), table)


def variants_to_try(box, most):
    if regions.count([box]) <= most:
        return regions.variants(box)
    rng, choices = random.Random(0), {axis: sorted(values) for axis, values in box.items()}
    return ({axis: rng.choice(values) for axis, values in choices.items()} for _ in range(most))


def test_every_variant_reaches_its_kernel_and_every_kernel_is_reached(built):
    reached = set()
    for part in built.plan.families:
        for kernel, region in part.reached.items():
            with built.table.as_if_verified():
                answers = {
                    built.table.dispatch(part.family.name, variant, kernel.backend.name).text
                    for box in region
                    for variant in variants_to_try(box, built.whole_box)
                }
            assert answers == {kernel.name}
            reached |= answers
        assigned = [box for region in part.reached.values() for box in region]
        assert regions.subtract(part.covered, *assigned) == []
    assert reached == {kernel["name"] for kernel in built.table.manifest["kernels"]}


def test_the_manifest_s_examples_reach_their_kernels(built):
    kernels = built.table.manifest["kernels"]
    for kernel in kernels:
        assert kernel["examples"]
        preferred = next(
            k["backend"]
            for k in kernels
            if (k["family"], k["sm"]) == (kernel["family"], kernel["sm"]) and not k["gated"]
        )
        for example in kernel["examples"]:
            variant = {axis: HeadDim(**v) if axis == "head_dim" else v for axis, v in example.items()}
            for backend in {
                kernel["backend"],
                "any" if kernel["backend"] == preferred else kernel["backend"],
            }:
                with built.table.as_if_verified() if kernel["gated"] else nullcontext():
                    answer = built.table.dispatch(kernel["family"], {**variant, "sm": kernel["sm"]}, backend)
                assert answer.text == kernel["name"]


def test_no_kernel_spills_or_serialises_wgmma(built):
    kernels = built.table.manifest["kernels"]
    assert {kernel["name"]: kernel["spill_bytes"] for kernel in kernels if kernel["spill_bytes"]} == {}
    assert [kernel["name"] for kernel in kernels if kernel["serialized_wgmma"]] == []


def test_every_kernel_fits_its_sm(built):
    for kernel in built.table.manifest["kernels"]:
        assert kernel["shared_bytes"] <= shared_limit(kernel["sm"])
        assert 0 < kernel["registers"] * kernel["tiles"]["threads"] <= 65536


def test_the_library_needs_only_the_c_runtime_and_shows_only_its_interface(library_dir):
    def output(*command):
        path = library_dir / manifest_of(library_dir)["library"]["path"]
        return subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout

    needed = re.findall(r"NEEDED\s+(lib[a-z]+|ld)\b", output("objdump", "-p"))
    assert set(needed) <= {"libc", "libm", "libdl", "libpthread", "ld", "libstdc", "libgcc"}
    symbols = [line.split()[-1] for line in output("nm", "-D", "--defined-only").splitlines()]
    assert "attngen_attention" in symbols and all(symbol.startswith("attngen_") for symbol in symbols)


@pytest.fixture(scope="module")
def explain():
    """Explains calls to a library that has bf16, size 128 and 16-bit or FP8 caches, for SM89."""
    out = build_sample("89")
    return lambda call: gen_kernels("explain", "--out", out, *call.split())


def test_explain_names_the_kernel_and_its_rivals(explain):
    general = "prefill_sm89_portable_d128_bf16_kv_same"
    lean = f"{general}_no_alibi_no_softcapping_lean"
    plain = explain("dtype=bfloat16 head_dim=80 mask=causal")
    assert plain.exit_code == 0
    assert f"Kernel: {lean}\n" in plain.stdout and f"Not {general}: it could serve it" in plain.stdout
    biased = explain("--sm 8.9 prefill dtype=bf16 head_dim=128 alibi=yes")
    assert f"Kernel: {general}\n" in biased.stdout
    assert f"Not {lean}: it does not serve alibi=true" in biased.stdout


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("dtype=bf16 head_dim=256 kv_dtype=fp8 layout=paged", "_bf16_kv_fp8, lacks head_dim: 256."),
        ("dtype=bf16 head_dim=128 sm=86", "built for SM 89. Run `gen-kernels --sm 86`"),
        ("dtype=bf16 head_dim=128 sm=87", "built for SM 89. Run `gen-kernels --sm 87`"),
        ("dtype=bf16 head_dim=128 sm=90 --backend hopper", "`gen-kernels --sm 90 --backend hopper`"),
        (
            "dtype=bf16 head_dim=128 --backend hopper",
            "no hopper prefill kernels for SM89. They exist for SM 90.",
        ),
        ("dtype=bf16 head_dim=128 kv_dtype=fp8", "a quantised cache needs the layout q_paged_kv"),
        ("head_dim=128", "needs a dtype"),
        ("dtype=bf16 head_dim=64,128", "has one head_dim"),
        ("dtype=bf16 head_dim=128 alibbi=yes", "Did you mean 'alibi'?"),
    ],
)
def test_explain_says_why_there_is_no_kernel(explain, call, message):
    result = explain(call)
    assert result.exit_code == 1 and message in result.output


@pytest.mark.parametrize(
    "call",
    [
        "prefill dtype=fp16 head_dim=192/128 alibi=yes sm=90 layout=paged beams=yes",
        "prefill dtype=bf16 head_dim=256 kv_dtype=fp8 layout=paged mask=window ring=yes",
        "decode dtype=bf16 head_dim=64 kv_dtype=nvfp4 layout=paged rows=32",
        "prefill dtype=bf16 head_dim=512 layout=packed custom_mask=yes",
    ],
)
def test_the_entry_that_a_refusal_shows_is_a_spec_for_just_that_call(explain, tmp_path, call):
    heading, _, *entry = explain(call).stdout.splitlines()
    (tmp_path / "spec.yaml").write_text("\n".join(["version: 1", *entry]))
    ((family, (entry,)),) = entries.load(tmp_path / "spec.yaml").items()
    asked = dict(word.split("=") for word in heading.split()[1:])
    assert entry.matrix == {axis: {family.axis[axis].parse(text)} for axis, text in asked.items()}


def test_a_packed_call_is_told_to_add_its_whole_size_though_v_runs_in_slices():
    call = "attngen.explain(attngen.attention_qkv, torch.empty(1, 900, 3, 2, 512).bfloat16(), sm=89)"
    environment = os.environ | {"ATTNGEN_LIBRARY": str(build_sample("89"))}
    command = [sys.executable, "-c", f"import attngen, torch; {call}"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "- matrix: {sm: 89, head_dim: 512, " in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--sm 90 --only dtype=bf16 head_dim=64 layout=q_paged_kv distance_bias=true custom_mask=false",
        "--sm 100 --only dtype=fp8 head_dim=256 custom_mask=true",
    ],
)
def test_the_tightest_kernels_of_the_full_spec_do_not_spill(options):
    common = ["family=prefill", "kv_dtype=same", "skip_softmax=false", "--out", ROOT / "build/out/tightest"]
    result = gen_kernels("--spec", "full", "--strict", *options.split(), *common)
    assert result.exit_code == 0, result.stderr
