"""The planner, against worked examples and against planning variant by variant."""

import cProfile
import pstats

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.paths import SUPPORT

from attngen_families import regions
from attngen_families.axes import HeadDim
from attngen_families.errors import UserError
from attngen_families.family import Rule
from attngen_families.registry import families
from attngen_generator import paths
from attngen_generator.plan import selection, tiles
from attngen_generator.plan.planner import Selection, make_plan
from attngen_generator.spec.entries import Entry, load

PREFILL = families()["prefill"]
EXAMPLE = SUPPORT / "example.yaml"
ALL_SMS = "80,86,87,89,90,100,103,120,121"


def plan(spec=EXAMPLE, sm="", only=(), backends=()):
    return selection.plan_for(str(spec), [sm] if sm else [], only, backends)


@pytest.fixture
def names(tmp_path):
    """The kernels of one prefill entry, less the part of their names that all share."""

    def names(matrix, rest="", sm="90"):
        path = tmp_path / "spec.yaml"
        path.write_text(f"version: 1\nprefill: {{matrix: {{dtype: bf16, {matrix}}}, {rest}}}")
        return [kernel.name.split("_", 3)[3].replace("_bf16", "") for kernel in plan(path, sm).kernels]

    return names


def test_the_example_spec():
    (part,) = plan().families
    per_size = 4 * 3 * 2**4  # layouts, masks, the three flags and sinks
    assert regions.count(part.covered) == 2 * 5 * per_size
    assert {why: regions.count(region) for why, region in part.dropped.items()} == {
        f"no model of ours needs it ({EXAMPLE}:12)": 2 * per_size
    }
    # Two loaders on SM90; on SM100 one, and two more for the sizes that blackwell serves.
    assert len(part.reached) == ((2 + 1) * 5 + 2 * 4) * 4
    assert {(k.sm, k.backend.name, k.arch) for k in part.reached} == {
        (90, "hopper", "sm_90a"),
        (100, "blackwell", "sm_100a"),
        (100, "portable", "sm_100"),
    }


def test_the_command_line_chooses_sms_back_ends_and_parts():
    assert plan(sm="sm_80, 12.0").sms == [80, 120]
    assert len(plan(only=["sm=90", "dtype=bfloat16", "head_dim=64,128", "alibi=on"]).kernels) == 8
    both = plan(backends=["portable", "hopper"]).kernels
    assert list(dict.fromkeys((k.sm, k.backend.name) for k in both)) == [
        (100, "portable"),
        (90, "hopper"),
        (90, "portable"),
    ]
    assert {kernel.backend.name for kernel in plan(backends=["portable"]).kernels} == {"portable"}
    assert {k.backend.name for k in plan(sm="100", backends=["blackwell"]).kernels} == {
        "blackwell",
        "portable",
    }
    assert plan(backends=["hopper"]).sms == [90, 100]


def test_a_size_runs_on_the_smallest_that_holds_it(names):
    assert names("head_dim: [16, 40, 72], layout: separate") == ["tma_d64_kv_same", "tma_d96_kv_same"]
    assert names("head_dim: [136/64, 64/136], layout: separate") == [
        "tma_d192v128_kv_same",
        "tma_d192_kv_same",
    ]
    assert names("head_dim: [64/512, 264/8, 512], layout: separate") == [
        "tma_d256_kv_same",
        "tma_d512_kv_same",
    ]
    assert names("head_dim: 512, kv_dtype: fp8") == ["gather_d512v256_kv_fp8"]
    assert names("head_dim: 96, kv_dtype: fp8") == ["gather_d128_kv_fp8"]


def test_only_an_entry_with_a_mask_or_bias_gets_kernels_that_take_them(names):
    assert names("head_dim: 128, beams: [no, yes]", sm="80") == ["d128_kv_same"]
    assert names("head_dim: 128, bias: [no, yes]", sm="80") == ["d128_kv_same_patterns"]


def test_features_do_not_multiply_kernels(names):
    flags = ", ".join(
        f"{axis.name}: [no, yes]" for axis in PREFILL.axes if axis.is_flag and not axis.compiled
    )
    assert names(f"head_dim: 128, {flags}") == [
        f"{loader}_d128_kv_same_patterns" for loader in ("tma", "gather", "listed")
    ]
    assert names(f"head_dim: 128, {flags}", sm="80") == [
        "d128_kv_same_patterns",
        "listed_d128_kv_same_patterns",
    ]


@pytest.mark.parametrize(
    ("axis", "count"), [("layout", 4), ("alibi", 4), ("softcapping", 4), ("return_softmax", 4)]
)
def test_a_specialised_axis_gives_a_kernel_for_each_value(names, axis, count):
    """A flag has a kernel of each loader for each value, and a layout only one."""
    matrix = "head_dim: 128, alibi: [no, yes], softcapping: [no, yes], return_softmax: [no, yes]"
    assert len(names(matrix, f"specialize: {axis}")) == count


def test_a_point_comes_first_and_leaves_out_rare_flags(names):
    point = "specialize: {head_dim: 128, alibi: true}"
    assert names("head_dim: [64, 128], layout: separate, alibi: [no, yes]", point) == [
        "tma_d64_kv_same",
        "tma_d128_kv_same_alibi",
        "tma_d128_kv_same",
    ]
    assert names("head_dim: 128, layout: separate, alibi: yes", point) == ["tma_d128_kv_same_alibi"]
    assert names("head_dim: 128, layout: paged, alibi: yes", point) == ["gather_d128_kv_same_alibi_lean"]
    assert len(names("head_dim: 128, layout: paged, alibi: yes, tree_mask: [no, yes]", point)) == 2


def test_the_default_spec_has_no_holes_in_the_full_cross():
    default = plan("default", ALL_SMS)
    (part,) = (part for part in default.families if part.family is PREFILL)
    cross = {
        **PREFILL.everything,
        **{axis.name: frozenset([False]) for axis in PREFILL.axes if axis.rare},
        "kv_dtype": frozenset(["same"]),
    }
    for dtypes, step, fast in ((["fp16", "bf16"], 8, [False]), (["fp8"], 16, [False, True])):
        sizes = frozenset(HeadDim(size, size) for size in range(16, 257, step))
        wanted = regions.narrow(cross, {"dtype": dtypes, "head_dim": sizes, "fast_fp8": fast})
        assert regions.subtract([wanted], *part.covered) == []
    for part in default.families:
        assert set(part.dropped) <= {rule.why for rule in part.family.rules}
        assert {kernel.sm for kernel in part.reached} == set(default.sms)
    is_linear = [kernel.family.folder == "linear" for kernel in plan("default", "90,100").kernels]
    assert is_linear.count(False) <= 450 and is_linear.count(True) <= 22


def test_the_full_spec_has_the_whole_cross_and_every_kernel_of_the_default():
    full, default = plan("full", "90"), plan("default", "90")
    assert {kernel.name for kernel in default.kernels} < {kernel.name for kernel in full.kernels}
    sizes = frozenset(HeadDim(size, size) for size in range(8, 513, 8))
    for part in full.families:
        cross = regions.narrow(part.family.everything, {"sm": [90]})
        if "head_dim" in cross:
            cross = {**cross, "head_dim": sizes}
        meant = regions.subtract([cross], *(rule.when for rule in part.family.rules))
        assert regions.count(regions.select(part.covered, cross)) == regions.count(meant)


@pytest.mark.parametrize("flag", ["chunks", "key_ranges", "custom_mask", "bias", "distance_bias"])
def test_the_default_spec_lists_each_mask_and_bias_for_every_kernel_that_takes_it(flag):
    """So that `verify` tries it there."""
    for part in plan("default", "90").families:
        for kernel, region in part.reached.items():
            if flag in kernel.serves and flag not in kernel.fixed:
                assert regions.select(region, {flag: [True]}), kernel.name


def test_planning_grows_no_faster_than_the_matrix():
    """Counts function calls, which unlike time are the same on a busy machine."""
    spec = load("default")

    def work(sms):
        with cProfile.Profile() as profile:
            variants = make_plan(spec, Selection(frozenset(sms))).variant_count
        return pstats.Stats(profile).total_calls / variants

    work([80])  # reads the tile tables
    assert work(map(int, ALL_SMS.split(","))) < 1.2 * work([80])


def test_too_many_kernels_are_refused(tmp_path):
    path = tmp_path / "spec.yaml"
    path.write_text(f"version: 1\nextend: default\nprefill: {{specialize: [{', '.join(PREFILL.axis)}]}}")
    with pytest.raises(UserError, match="more than 4,000 kernels"):
        plan(path, "90")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("{when: {head_dim: 256}, rows: 512, keys: 64}", r"portable.yaml:2: .* bytes of shared memory"),
        ("{when: {head_dim: 64}, rows: 64, keys: 64}", r"portable.yaml has no row for .*head_dim: 128"),
        ("{when: {head_dim: 256}, rows: 64, keys: 6;4}", r"portable.yaml:2: .* a positive whole number"),
    ],
)
def test_a_bad_tile_table_is_named(tmp_path, monkeypatch, request, row, message):
    (tmp_path / "tiles").mkdir()
    (tmp_path / "tiles/prefill_portable.yaml").write_text(f"version: 1\ntiles: {row}")
    monkeypatch.setattr(paths, "SPECS", tmp_path)
    tiles.tile_table.cache_clear()
    request.addfinalizer(tiles.tile_table.cache_clear)
    with pytest.raises(UserError, match=message):
        plan(sm="80", only=["head_dim=128"])


CHOICES = {
    "sm": [80, 90],
    "head_dim": [HeadDim(40, 40), HeadDim(96, 96), HeadDim(128, 128), HeadDim(192, 128)],
    "kv_dtype": ["same", "fp8"],
    "layout": ["packed_qkv", "q_paged_kv"],
    "alibi": [False, True],
    "tree_mask": [False, True],
    "beams": [False, True],
}
FIXED = {axis.name: frozenset(axis.values[:1]) for axis in PREFILL.axes} | {"mask": frozenset(["causal"])}
subsets = {axis: st.frozensets(st.sampled_from(values), min_size=1) for axis, values in CHOICES.items()}
conditions = st.lists(st.sampled_from(list(CHOICES)), min_size=1, max_size=3).flatmap(
    lambda axes: st.fixed_dictionaries({axis: subsets[axis] for axis in axes})
)
entries = st.builds(
    Entry,
    matrix=st.fixed_dictionaries(subsets).map(lambda chosen: FIXED | chosen),
    excludes=st.lists(st.builds(Rule, st.sampled_from("xy"), conditions), max_size=2),
    specialized_axes=st.frozensets(st.sampled_from(list(CHOICES)), max_size=2),
    points=st.lists(conditions, max_size=2),
)


def listed(region):
    return [frozenset(variant.items()) for box in region for variant in regions.variants(box)]


def meets(variant, condition):
    return all(value in condition[axis] for axis, value in variant if axis in condition)


@settings(max_examples=150)
@given(st.lists(entries, min_size=1, max_size=3))
def test_random_specs_agree_with_planning_variant_by_variant(entries):
    (part,) = make_plan({PREFILL: entries}, Selection()).families
    asked = set(listed(entry.matrix for entry in entries))
    wanted = {
        variant
        for entry in entries
        for variant in listed([entry.matrix])
        if not any(meets(variant, rule.when) for rule in (*PREFILL.rules, *entry.excludes))
    }
    dropped = listed(box for region in part.dropped.values() for box in region)
    assert set(dropped) == asked - wanted and len(dropped) == len(asked - wanted)
    assert set(listed(part.covered)) == wanted and regions.count(part.covered) == len(wanted)

    kernels = list(part.reached)
    assert len({kernel.name for kernel in kernels}) == len(kernels)
    first = {variant: next(k for k in kernels if meets(variant, k.serves)) for variant in wanted}
    assert first == {variant: kernel for kernel in kernels for variant in listed(part.reached[kernel])}
    assert set(first.values()) == set(kernels)
    assert all(
        kernels.index(narrow) < kernels.index(wide) for narrow in kernels for wide in part.can_serve[narrow]
    )
