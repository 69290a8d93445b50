"""Specs as people type them, and the messages for those that are wrong."""

import re
import time

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from tests.support.paths import SUPPORT

from attngen_families.axes import HeadDim
from attngen_families.errors import UserError
from attngen_families.registry import families
from attngen_generator.spec import document, entries, schema, tuning_table

PREFILL = families()["prefill"]
EXAMPLE = (SUPPORT / "example.yaml").read_text()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("specs") / "spec.yaml"

    def load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return entries.load(path)

    return load


def with_matrix(**axes):
    fields = {"dtype": "bf16", "head_dim": "128", **axes}
    return "version: 1\nprefill:\n  matrix:\n" + "".join(f"    {k}: {v}\n" for k, v in fields.items())


@pytest.mark.parametrize(
    ("axis", "typed", "meant"),
    [
        *[("sm", text, [90]) for text in ("SM90", "sm_90", "9.0", "'90'", "sm_90a", "SM 90", "compute_90")],
        ("sm", "[10.0, 8.6, sm_120]", [100, 86, 120]),
        ("sm", "90, 100", [90, 100]),
        ("dtype", "[bfloat16, Float16]", ["bf16", "fp16"]),
        ("dtype", "[BF16, torch.bfloat16]", ["bf16"]),
        ("kv_dtype", "float8_e4m3fn", ["fp8"]),
        ("layout", "Q-Paged-KV", ["q_paged_kv"]),
        *[("alibi", text, [True]) for text in ("yes", "on", "True", "TRUE", "1", "'true'")],
        ("alibi", "[no, Off]", [False]),
        ("head_dim", "064", [HeadDim(64, 64)]),
        ("head_dim", "{qk: 192, v: 128}", [HeadDim(192, 128)]),
        ("head_dim", "[64, 192/128]", [HeadDim(64, 64), HeadDim(192, 128)]),
    ],
)
def test_spellings(load, axis, typed, meant):
    assert load(with_matrix(**{axis: typed}))[PREFILL][0].matrix[axis] == set(meant)


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        EXAMPLE.replace("  ", "\N{NO-BREAK SPACE} "),
        EXAMPLE.replace("return_softmax", "Return-Softmax"),
        EXAMPLE.replace("[false, true]", "&both [no, yes]", 1).replace("[false, true]", "*both"),
        EXAMPLE.replace("sm: [90, 100]", "<<: {sm: [90, 100], dtype: fp16}"),
        EXAMPLE.replace("specialize", "specialise"),
        EXAMPLE.replace("[alibi, softcapping]", "alibi, softcapping"),
        EXAMPLE + "---\n",
    ],
    ids=range(10),
)
def test_ways_of_saving_one_spec(load, saved):
    assert load(saved) == load(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", 1, "the file is empty"),
        ("- a", 1, "has a list where it needs a mapping"),
        ("version: 1", 1, "asks for nothing"),
        ("version: 2\nfuture: 1", 1, "version '2' is unknown"),
        (EXAMPLE.replace("version: 1\n", ""), 1, "'version' is missing"),
        (EXAMPLE.replace("prefill", "prefil"), 2, "Did you mean 'prefill'?"),
        (EXAMPLE.replace("head_dim: [", "headdim: ["), 6, "Did you mean 'head_dim'?"),
        (EXAMPLE.replace("softcapping:", "alibi:"), 9, "'alibi' was already given at"),
        (EXAMPLE.replace("    dtype: [fp16, bf16]\n", ""), 4, "'dtype' is missing"),
        (
            EXAMPLE.replace("bf16]", "\n      bf61]"),
            6,
            "'bf61' is not a value of dtype. Did you mean 'bf16'?",
        ),
        (EXAMPLE.replace("[90, 100]", "75"), 4, "'75' is not an SM"),
        (EXAMPLE.replace("[90, 100]", "9"), 4, "'9' is not an SM"),
        (EXAMPLE.replace("64,", "59,"), 6, "The nearest is 64"),
        (EXAMPLE.replace("64,", "{qk: 192},"), 6, "'v' is missing"),
        (EXAMPLE.replace("[fp16, bf16]", "[]"), 5, "'dtype' has nothing where it needs"),
        (EXAMPLE.replace("[fp16, bf16]", ""), 5, "'dtype' has nothing where it needs"),
        (EXAMPLE.replace("[fp16, bf16]", "[[fp16]]"), 5, "'dtype' has a list where it needs"),
        (EXAMPLE.replace("[fp16, bf16]", "[fp16, bf16"), 6, "flow sequence from line 5"),
        (EXAMPLE.replace("    dtype", "\tdtype"), 5, "Indent with spaces"),
        (EXAMPLE.replace("{dtype: fp16, head_dim: 256}", "{}"), 12, "'when' has nothing"),
        (EXAMPLE.replace(", why: no model of ours needs it", ""), 12, "'why' is missing"),
        (EXAMPLE.replace("[alibi,", "[alibbi,"), 13, "Did you mean 'alibi'?"),
        (EXAMPLE.replace("[alibi,", "[{head_dim: 96},"), 13, "outside the matrix"),
        (EXAMPLE + "---\nversion: 1", 15, "a second YAML document"),
        ("version: 1\nprefill: {specialize: alibi}", 2, "'matrix' is missing"),
        ("version: 1\nextend: nowhere.yaml", 2, "There is no spec file"),
        ("version: 1\nextend: spec.yaml", 2, "cycle: spec.yaml -> spec.yaml"),
        ("version: 1\nprefill: &a [*a]", 2, "names no finished anchor"),
        (f"```yaml\n{EXAMPLE}```", 1, "Remove Markdown's"),
        ("version: 1\n# \x00", 2, "control character"),
        *(
            (EXAMPLE.replace("no model of ours needs it", f'"a{escape}b"'), 12, "escape")
            for escape in (r"\ud800", r"\0", r"\U00110000", r"\UFFFFFFFF")
        ),
        (b"version: 1\n# caf\xe9", 2, "not UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_spec_gets_file_line_and_cause(load, text, line, message):
    with pytest.raises(UserError, match=rf"spec\.yaml:{line}: .*{re.escape(message)}"):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60)), "at most"),
        ("a: " + "[" * 5000, "at most"),
        ("# " + "x" * 300_000, "larger than 256 KB"),
        ("version: 1\nprefill:\n" + "- matrix: {dtype: bf16, head_dim: 64}\n" * 501, "at most 500"),
    ],
    ids=["aliases", "nesting", "bytes", "entries"],
)
def test_oversized_specs_are_refused_quickly(load, text, message):
    start = time.process_time()
    with pytest.raises(UserError, match=message):
        load(text)
    assert time.process_time() - start < 3


CHAIN = "".join(f"- &a{i + 1} {'[' * 15}*a{i}{']' * 15}\n" for i in range(70))


@pytest.mark.parametrize(
    "read",
    [entries.load, tuning_table.read, lambda path: document.read(path, schema.tile_table([], ["rows"]))],
    ids=["spec", "tuning table", "tile table"],
)
@pytest.mark.parametrize(
    "text",
    [
        f"version: 1\nextend: [&a {'x' * 150_000}{',*a' * 20_000}]",
        f"- &a0 x\n{CHAIN}",
        f"- &a [{'x,' * 30_000}]\n- *a",
    ],
    ids=["bytes", "levels", "values"],
)
def test_limits_hold_with_aliases_expanded(tmp_path, read, text):
    (tmp_path / "file.yaml").write_text(text)
    with pytest.raises(UserError, match=r"file\.yaml:\d+: with its aliases expanded, a file has at most"):
        read(tmp_path / "file.yaml")


def test_merges_add_no_level(load):
    entries = "".join(f"- matrix: &m{i + 1} {{<<: *m{i}}}\n" for i in range(30))
    assert (
        len(load(f"version: 1\nprefill:\n- matrix: &m0 {{dtype: bf16, head_dim: 64}}\n{entries}")[PREFILL])
        == 31
    )


def test_a_table_that_is_named_again_and_again_is_read_once(load, tmp_path):
    tuning_table.write({f"k{i}": tuning_table.Row({"keys": 1}) for i in range(300)}, tmp_path / "tuning.yaml")
    start = time.process_time()
    assert len(load(f"{EXAMPLE}tuning: [&t {tmp_path}/tuning.yaml{',*t' * 1000}]").tuning) == 300
    assert time.process_time() - start < 3


def test_extend_adds_entries_and_amends_inherited_ones(tmp_path):
    (tmp_path / "bases").mkdir()
    (tmp_path / "bases/base.yaml").write_text(EXAMPLE)
    (tmp_path / "bases/middle.yaml").write_text("version: 1\nextend: base.yaml")
    (tmp_path / "top.yaml").write_text(
        "version: 1\nextend: bases/middle.yaml\nprefill:\n"
        "  - matrix: {dtype: fp16, head_dim: 96}\n"
        "  - exclude: {when: {mask: window}, why: unused}\n"
    )
    base, added = entries.load(tmp_path / "top.yaml")[PREFILL]
    assert added.matrix["head_dim"] == {(96, 96)}
    assert base.specialized_axes == {"alibi", "softcapping"} and not added.specialized_axes
    assert [rule.why for rule in added.excludes] == [f"unused ({tmp_path}/top.yaml:5)"]
    assert base.excludes[1:] == added.excludes


def test_a_spec_can_extend_the_shipped_one_whose_name_it_has(tmp_path):
    (tmp_path / "default.yaml").write_text("version: 1\nextend: default")
    assert entries.load(tmp_path / "default.yaml") == entries.load("default")


def test_a_longer_cycle_is_named(tmp_path):
    for name, base in ["ab", "bc", "ca"]:
        (tmp_path / name).write_text(f"version: 1\nextend: {base}")
    with pytest.raises(UserError, match=r"c:2: .* a -> b -> c -> a"):
        entries.load(tmp_path / "a")


def test_specs_that_fan_out_are_refused(tmp_path):
    (tmp_path / "0").write_text(EXAMPLE)
    for level in range(1, 40):
        (tmp_path / str(level)).write_text(f"version: 1\nextend: ['{level - 1}', '{level - 1}']")
    with pytest.raises(UserError, match="extends at most"):
        entries.load(tmp_path / "39")


def loads_or_names_a_line(load, text):
    try:
        entries = load(text)[PREFILL]
    except UserError as error:
        return re.search(r"spec\.yaml:\d+: ", str(error))
    return all(
        values <= PREFILL.everything[axis] for entry in entries for axis, values in entry.matrix.items()
    )


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 12), st.text("[]{}:,-&*!#'\"|>?<\n\t\\ a9", max_size=4))
def test_any_typo_loads_or_names_a_line(load, start, length, typed):
    assert loads_or_names_a_line(load, EXAMPLE[:start] + typed + EXAMPLE[start + length :])


words = st.sampled_from(
    ["matrix", "exclude", "specialize", "when", "why", "qk", "v", "head_dim", "dtype", "64"]
)
trees = st.recursive(
    words | st.text(max_size=3),
    lambda t: st.lists(t, max_size=2) | st.dictionaries(words, t, max_size=3),
    max_leaves=8,
)


@given(st.sampled_from(["matrix", "exclude", "specialize", "head_dim", "extend"]), trees)
def test_any_shape_loads_or_names_a_line(load, key, tree):
    document = yaml.safe_load(EXAMPLE)
    parent = {"extend": document, "head_dim": document["prefill"]["matrix"]}.get(key, document["prefill"])
    parent[key] = tree
    assert loads_or_names_a_line(load, yaml.safe_dump(document))
