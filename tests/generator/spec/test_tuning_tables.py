"""What a tuning table does to a plan, and which tiles tuning would try."""

import re

import pytest
from tests.support.generator_helpers import gen_kernels
from tests.support.paths import ROOT

from attngen_families.cards import shared_limit
from attngen_families.errors import UserError
from attngen_generator.cli.main import main
from attngen_generator.plan import tiles
from attngen_generator.plan.selection import plan_for
from attngen_generator.render import sources
from attngen_generator.spec import tuning_table
from attngen_generator.tune import building, search

SPEC = """version: 1
prefill: {matrix: {dtype: bf16, head_dim: 128, alibi: [false, true]}, specialize: {alibi: false}}
decode: {matrix: {dtype: bf16, head_dim: 128}}
merge: {matrix: {}}
"""
DECODE = "decode_sm90_portable_d128_bf16_kv_same_rows16"
GENERAL = "prefill_sm90_hopper_tma_d128_bf16_kv_same"
PAGE = (ROOT / "docs/tuning.md").read_text(encoding="utf-8")


def decode_row(warps):
    return {DECODE: tuning_table.Row({"warps": warps, "key_stages": 2, "blocks_per_sm": 1})}


@pytest.fixture
def plan(tmp_path):
    def planned(extra="", tables=()):
        (tmp_path / "spec.yaml").write_text(SPEC + extra)
        return plan_for(str(tmp_path / "spec.yaml"), ["90"], [], [], tables)

    return planned


def named(plan, name):
    return next(kernel for kernel in plan.kernels if kernel.name == name)


def test_a_row_changes_its_own_kernel_and_nothing_else(plan, tmp_path):
    fields = {"rows": 192, "keys": 64, "query_stages": 1, "key_stages": 3}
    tuning_table.write(
        {GENERAL: tuning_table.Row(fields), "not_in_this_plan": tuning_table.Row(fields)}, tmp_path / "t.yaml"
    )
    before, after = plan(), plan("tuning: t.yaml")
    assert tiles.fields_of(named(after, GENERAL)) == fields and named(after, GENERAL).tiles["threads"] == 512
    for old, new in zip(before.families, after.families, strict=True):
        assert [(k.name, x) for k, x in old.reached.items()] == [(k.name, x) for k, x in new.reached.items()]
        assert set(new.can_serve) == set(new.reached)
    old, new = (set(sources.render(each).cubins.values()) for each in (before, after))
    assert [cubin.split("-")[0] for cubin in new - old] == [GENERAL]


def test_later_tables_come_first_and_paths_start_at_their_spec(plan, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/spec.yaml").write_text(SPEC + "tuning: one.yaml")
    for name, warps in {"base/one.yaml": 1, "two.yaml": 2, "eight.yaml": 8}.items():
        tuning_table.write(decode_row(warps), tmp_path / name)

    def warps(*arguments):
        return named(plan(*arguments), DECODE).tiles["warps"]

    assert warps() == 4
    assert warps("extend: base/spec.yaml") == 1
    assert warps("extend: base/spec.yaml\ntuning: two.yaml") == 2
    assert warps("tuning: [two.yaml, eight.yaml]") == 8
    assert warps("tuning: eight.yaml", [tmp_path / "two.yaml"]) == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            f"{{kernel: {DECODE}, tiles: {{warps: 3, key_stages: 2, blocks_per_sm: 1}}}}",
            "cannot have warps: 3",
        ),
        (
            f"{{kernel: {DECODE}, tiles: {{warps: 8, key_stages: 6, blocks_per_sm: 1}}}}",
            "bytes of shared memory",
        ),
        (f"{{kernel: {DECODE}, tiles: {{warps: 2}}}}", "need just these fields: warps, key_stages"),
        (f"{{kernel: {DECODE}, tiles: {{warps: many}}}}", "a positive whole number"),
        (f"{{kernel: {DECODE}}}", "'tiles' is missing"),
        ("{kernel: merge_sm90_portable, tiles: {threads: 32}}", "cannot be tuned"),
        ("{kernel: a, tiles: {keys: 1}}, {kernel: a, tiles: {keys: 2}}", "Keep one of the two"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(plan, tmp_path, rows, message):
    (tmp_path / "t.yaml").write_text(f"version: 1\nkernels: [{rows}]")
    with pytest.raises(UserError, match=f"t.yaml:2: .*{message}"):
        plan("tuning: t.yaml")


def test_a_missing_or_newer_table_is_refused(plan, tmp_path):
    with pytest.raises(UserError, match=r"spec.yaml:5: .*t.yaml: cannot be read"):
        plan("tuning: t.yaml")
    (tmp_path / "t.yaml").write_text("version: 2\nkernels: []")
    with pytest.raises(UserError, match="version '2' is unknown"):
        plan("tuning: t.yaml")


@pytest.mark.parametrize("sm", [90, 120])
def test_every_attention_kernel_has_distinct_candidates_that_fit(sm):
    for kernel in plan_for("default", [str(sm)], ["family=prefill,decode", "dtype=bf16,fp8"], []).kernels:
        others = search.alternatives(kernel, 12)
        shapes = {tuning_table.spelled(tiles.fields_of(each)) for each in (kernel, *others)}
        assert len(shapes) == len(others) + 1 <= 13
        assert others or kernel.tiles["dim_qk"] == 512, kernel.name
        assert all(k.name == kernel.name and k.tiles["shared_bytes"] <= shared_limit(sm) for k in others)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_every_field_reaches_the_kernel_or_its_launcher_and_is_on_the_page(backend):
    render = sources._Renderer(sources._templates()).kernel
    kernels = plan_for("training", ["90"], ["dtype=bf16", "head_dim=128"], [backend]).kernels
    varied = set()
    for kernel in (k for k in kernels if k.family.folder != "attention" or not k.pinned):
        own = tiles.fields_of(kernel)
        for field, values in tiles.choices_of(kernel).items():
            assert f"`{field}`" in PAGE
            for value in set(values) - {own[field]}:
                other = tiles.with_fields(kernel, {**own, field: value})
                if other.tiles[field] == value:  # or else there is no room for so many blocks
                    assert field in kernel.family.tile_struct or render(other) != render(kernel)
                    varied.add(kernel.family.name)
    everywhere = {"prefill", "decode", "backward", "mla", "linear", "linear_step"}
    assert varied >= everywhere | ({"indexer", "gapped_gemm"} if backend == "hopper" else set())


def test_patterns_choose_kernels_which_keep_their_calls_and_the_families_that_they_need():
    whole = plan_for("default", ["90"], ["family=mla,mla_schedule,linear,linear_step,merge"], [])
    part, subjects = building.tunable_part(whole, ["*_packed_v4_*", "linear*bf16_gdn*"])
    assert sorted(kernel.family.name for kernel in subjects) == ["linear", "mla"]
    assert {kernel.family.name for kernel in set(part.kernels) - set(subjects)} == {
        "mla_schedule",
        "linear_step",
    }
    reached = {kernel: region for family in whole.families for kernel, region in family.reached.items()}
    assert all(family.reached.items() <= reached.items() for family in part.families)


def test_a_tuned_kernel_meets_the_shipped_tiles_again(plan, tmp_path):
    tuning_table.write(decode_row(1), tmp_path / "t.yaml")
    shipped, neighbour = search.alternatives(named(plan("tuning: t.yaml"), DECODE), 2)
    assert shipped.tiles == named(plan(), DECODE).tiles
    assert tiles.fields_of(neighbour) == {"warps": 1, "key_stages": 2, "blocks_per_sm": 2}


def test_a_general_kernel_is_timed_on_the_calls_that_are_left_to_it(plan):
    prefill = plan().families[[part.family.name for part in plan().families].index("prefill")]
    alibi = {k.name: search.typical_calls(k, region)[0]["alibi"] for k, region in prefill.reached.items()}
    assert alibi[GENERAL] == [True] and alibi[f"{GENERAL}_no_alibi"] == [False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sm 90 100", "one card at a time"),
        ("--sm 90 --only family=merge", "has tiles to tune"),
        ("--sm 90 -k decode* -k merge*", "'merge*' matches no kernel"),
        ("--sm 90 -k mla*", "also need the family mla_schedule"),
    ],
)
def test_a_selection_that_cannot_be_tuned_is_refused(tmp_path, options, message):
    (tmp_path / "spec.yaml").write_text(SPEC + "mla: {matrix: {dtype: bf16}}")
    result = gen_kernels("tune", "--build-only", "--spec", tmp_path / "spec.yaml", *options.split())
    assert result.exit_code == 1 and message in result.stderr


def test_the_page_has_every_option_and_a_table_that_applies(tmp_path):
    shared = {option.name for option in main.commands["plan"].params}
    for option in main.commands["tune"].params:
        assert option.name in shared or any(f"`{name}" in PAGE for name in option.opts)
    spec, rows = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
    (tmp_path / "spec.yaml").write_text(spec)
    (tmp_path / "tuning.yaml").write_text(rows)
    result = gen_kernels("plan", "--sm", 90, "--spec", tmp_path / "spec.yaml", "--only", "family=decode")
    assert result.exit_code == 0 and "Tuned tiles for 1 kernel.\n" in result.stderr
