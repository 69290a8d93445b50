"""What a spec may say under `variants`, and what the plan makes of it."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tests.families.attention.variants.variants_library import SPEC
from tests.support.paths import ROOT

from attngen_families.errors import UserError
from attngen_generator.cli import report as _report
from attngen_generator.plan.selection import plan_for
from attngen_generator.render import sources
from attngen_generator.spec import schema
from attngen_generator.spec.variants.expression import parse

SECTION = "decode: {matrix: {dtype: bf16, head_dim: 64, rows: 16, variant: %s}}\n"


@pytest.fixture
def plan(tmp_path):
    def plan(text):
        (tmp_path / "spec.yaml").write_text(text, encoding="utf-8")
        return plan_for(str(tmp_path / "spec.yaml"), ["90"], [], [])

    return plan


def spec(body, name="mine", values="mine"):
    return f"version: 1\nvariants:\n  {name}:\n    {body}\n" + SECTION % values


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("score: scor + 1", "Did you mean 'score'"),
        ("score: tan(score)", "Did you mean 'tanh'"),
        ("score: score.real", "is not allowed"),
        ("score: score ** 2", "is not allowed"),
        ("score: score + 'a'", "is not allowed"),
        ("score: score + True", "is not allowed"),
        ("score: score + 1j", "is not allowed"),
        ("score: min(score, x=1)", "is not allowed"),
        ("score: score + head[0]", "has an index"),
        ("score: score; 1", "not an expression"),
        ("score: 'score # note'", "comment"),
        ("score: score + 1e39", "32 bits"),
        ("score: score + 2147483648", "32 bits"),
        ("score: score % 2", "is not an int"),
        ("score: score * (head > 1)", "a number is needed"),
        ("score: abs(score, 1)", "one argument"),
        ("score: max(score)", "two or more"),
        ("score: " + "-" * 40 + "score", "32 levels"),
        ("score: " + "-" * 1990 + "score", "32 levels"),
        ("score: max(" + "score, " * 120 + "1)", "200 terms"),
        ("score: " + "1+" * 1500 + "1", "2,000 characters"),
        ("mask: k_pos", "true or false is needed"),
        ("mask: (k_pos > 1) & (head > 1)", "Join conditions"),
        ("mask: score > 0", "cannot use 'score'"),
        ("maks: k_pos > 0", "Did you mean 'mask'"),
        ("{arguments: {a: float per heads}, score: a}", "Did you mean 'head'"),
        ("{arguments: {a: double}, score: a}", "is not a type"),
        ("{arguments: {a: int from 3 to 1}, score: a}", "is empty"),
        ("{arguments: {a: float from 0 to inf}, score: a}", "finite"),
        ("{arguments: {a: int}, score: score}", "never used"),
        ("{arguments: {head: int}, score: head}", "already has a meaning"),
        ("{arguments: {a b: int}, score: score}", "is not a name"),
        (
            f"{{arguments: {dict.fromkeys('abcdefg', 'int per key')}, score: a+b+c+d+e+f+g}}",
            "6 arrays",
        ),
    ],
    ids=lambda text: text[:24],
)
def test_a_fault_is_shown_with_its_line(plan, body, complaint):
    with pytest.raises(UserError, match=rf"spec\.yaml:4: .*{re.escape(complaint)}"):
        plan(spec(body))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (spec("score: score", name="none"), ":3: 'none' already has a meaning"),
        (spec("score: score", name="a();"), ":3: 'a();' is not a name"),
        (spec("arguments: {}"), ":3: mine does nothing"),
        (spec("score: score", values="mien"), "Did you mean 'mine'"),
        ("version: 1\n" + SECTION % "mine", ":2: the spec defines no variant"),
        (spec("score: score", name="alibi", values="alibi") + f"extend: {SPEC}", "defines alibi differently"),
    ],
    ids=range(6),
)
def test_names_must_be_plain_defined_and_unique(plan, text, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        plan(text)


@given(
    st.lists(st.sampled_from([*"x()+-*/%<,.1e_[]\0é", " if ", " else ", " not ", "min", " "])).map("".join)
)
def test_any_text_gives_a_tree_or_a_clear_error(text):
    try:
        tree = parse(text, {"x": "int"}, "float")
    except UserError:
        return
    assert tree.type == "float" and tree.names <= {"x"}


def test_a_variant_adds_its_kernels_to_those_of_a_base(plan, tmp_path):
    base = plan("version: 1\ndecode: {matrix: {dtype: bf16, head_dim: 64, rows: 16}}")
    (tmp_path / "spec.yaml").rename(tmp_path / "base.yaml")
    extended = plan(spec("mask: k_pos != 1") + "extend: base.yaml")
    (name,) = (kernel.name for kernel in base.kernels)
    assert [kernel.name for kernel in extended.kernels] == [name, f"{name}_variant_mine"]
    assert list(sources.render(extended).cubins.values())[:1] == list(sources.render(base).cubins.values())


def test_the_plan_says_why_trees_are_dropped(plan):
    report = _report.as_json(plan(spec("score: score", values="mine, layout: paged, tree_mask: [no, yes]")))
    assert "a variant cannot have a tree_mask" in json.dumps(report["families"]["decode"]["dropped"])


def test_device_code_holds_none_of_the_user_s_words(plan):
    files = sources.render(plan(spec("{arguments: {zebra: int per key}, score: score + 0x1_0*zebra}"))).files
    (source,) = (text for path, text in files.items() if path.startswith("generated/kernels/"))
    assert b"16" in source and b"zebra" not in source and b"0x1" not in source


def test_only_heavy_variants_get_smaller_hopper_tiles():
    kernels = plan_for(str(SPEC), ["90"], ["family=prefill"], []).kernels
    keys = {kernel.fixed["variant"]: kernel.tiles["keys"] for kernel in kernels}
    assert keys["alibi"] == keys["none"] > keys["reals"] == keys["documents"]


def test_editors_accept_the_syntax():
    import jsonschema
    import yaml

    jsonschema.validate(yaml.safe_load(SPEC.read_text()), schema.for_editors())


def test_each_spec_in_the_manual_can_be_planned(plan):
    specs = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/variants.md").read_text(), re.DOTALL)
    assert specs and all(plan(text).definitions for text in specs)
