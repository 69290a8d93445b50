"""The code written for random expressions, compiled for the CPU, against the reference and against Python."""

import ctypes
import math
import random
import subprocess
from itertools import chain
from pathlib import Path

import jinja2
import pytest
import torch
from tests.support.paths import ROOT
from tests.support.probes import include_flags

from attngen._families.attention.reference.variant import evaluate_tree
from attngen_generator.spec.variants import cuda
from attngen_generator.spec.variants.definition import PLACES, Argument, Definition
from attngen_generator.spec.variants.expression import parse

TEMPLATES = ROOT / "templates"
ARGUMENTS = (
    Argument("n", "int", None, 0, 0),
    Argument("x", "float", None, 0, 0),
    Argument("by_head", "float", "head", 0, 0),
    Argument("by_key", "int", "key", 0, 0),
)
TYPES = PLACES | {argument.name: argument.type for argument in ARGUMENTS} | {"score": "float"}
FORMS = {
    "i": [
        *(f"({{i}} {sign} {{i}})" for sign in ("+", "-", "-", "*", "//", "%", "&", "|", "^")),
        *("(-{i})", "abs({i})", "min({i}, {i})", "max({i}, {i})", "({i} if {b} else {i})"),
    ],
    "f": [
        *("({f} + {f})", "({f} - {i})", "({f} * {f})", "({f} / (1 + abs({f})))", "(-{f})", "abs({f})"),
        *("min({f}, {f})", "max({f}, {i})", "({f} if {b} else {f})", "float({i})", "tanh({f})"),
        *("exp(-abs({f}))", "log(1 + abs({f}))", "sqrt(1 + abs({f}))"),
    ],
    "b": [
        *(f"({{i}} {sign} {{i}})" for sign in ("<", "<=", ">", ">=", "==", "!=")),
        *("({b} and {b})", "({b} or {b})", "(not {b})", "({i} < {i} <= {i})", "({i} / 3 >= {i})"),
    ],
}
LEAVES = {
    "i": [*PLACES, "k_pos", "k_pos", "n", "by_key", "3", "8"],
    "f": ["score", "score", "x", "by_head", "0.3"],
    "b": ["(k_pos < q_pos)", "(by_key == 1)"],
}
COLUMNS = torch.tensor([8 * (slot // 2) + slot % 2 for slot in range(8)])


def draw(kind, depth, source):
    if depth == 0:
        return source.choice(LEAVES[kind])
    head, *parts = source.choice(FORMS[kind]).split("{")
    return head + "".join(draw(part[0], source.randrange(depth), source) + part[2:] for part in parts)


SOURCE = random.Random(0)
EXPRESSIONS = [
    ("score - by_head * abs(q_pos - k_pos)", "k_pos > 0"),
    ("(k_pos * 1103515245 + 12345) % 7", "(-2147483647 - 1) // (k_pos - 6) < (-2147483647 - 1) % -3"),
    *((draw("f", 4, SOURCE), draw("b", 4, SOURCE)) for _ in range(150)),
]
DEFINITIONS = [
    Definition("drawn", ARGUMENTS, parse(score, TYPES, "float"), parse(mask, TYPES, "bool"))
    for score, mask in EXPRESSIONS
]


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probe")
    template = jinja2.Template((TEMPLATES / "attention/variant/code.j2").read_text())
    configs = (
        f"struct Config{i} : WithBias {{ {template.render(variant=cuda.emit(definition))} }};\nPROBE({i})\n"
        for i, definition in enumerate(DEFINITIONS)
    )
    (folder / "probe.cpp").write_text('#include "variant_probe.h"\n' + "".join(configs))
    includes = [f"-I{Path(__file__).with_name('probe')}", *include_flags(folder)]
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *includes, "probe.cpp", "-o", "probe.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "probe.so"))


@pytest.mark.parametrize("first_key", [0, 6, 18])
def test_the_code_agrees_with_the_reference(probe, first_key):
    keys = first_key + COLUMNS
    scores = torch.randn(2, 8, generator=torch.Generator().manual_seed(first_key))
    scores[1, 5] = -math.inf
    names = {  # as in variant_probe.h
        name: torch.tensor(value)
        for name, value in zip(PLACES, ([[26], [29]], 0, [[0], [1]], 1, 5, 30), strict=True)
    }
    names |= {"n": torch.tensor(-5), "x": torch.tensor(0.75), "by_head": torch.tensor([[0.5], [-0.125]])}
    names |= {"k_pos": keys, "score": scores, "by_key": (keys % 5 - 2) * (keys < 20)}
    for index, definition in enumerate(DEFINITIONS):
        found = scores.clone()
        getattr(probe, f"probe{index}")(ctypes.c_void_p(found.data_ptr()), first_key)
        expected = evaluate_tree(definition.score.to_json(), names, torch.float32).where(
            scores.isfinite(), -math.inf
        )
        expected = expected.masked_fill(
            ~evaluate_tree(definition.mask.to_json(), names, torch.float32), -math.inf
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, msg=str(EXPRESSIONS[index]))


def test_a_mask_s_bounds_hold_and_often_decide(probe):
    source, verdicts = random.Random(2), []
    names = {name: torch.tensor(x) for name, x in {"request": 1, "q_len": 5, "kv_len": 30, "n": -5}.items()}
    for index, definition in enumerate(DEFINITIONS):
        for _ in range(6):
            ends = [sorted(source.choices(range(end), k=2)) for end in (5, 2, 30)]
            tokens, heads, keys = torch.meshgrid(*(torch.arange(a, b + 1) for a, b in ends), indexing="ij")
            names |= {
                "q_pos": 25 + tokens,
                "head": heads,
                "k_pos": keys,
                "by_key": (keys % 5 - 2) * (keys < 20),
            }
            shown = evaluate_tree(definition.mask.to_json(), names, torch.float32)
            verdict = getattr(probe, f"judge{index}")((ctypes.c_int * 6)(*chain(*ends)))
            assert {0: not shown.any(), 1: True, 3: shown.all()}[verdict], (EXPRESSIONS[index][1], ends)
            verdicts.append(verdict)
    assert min(verdicts.count(0), verdicts.count(3)) > len(verdicts) / 6


def test_the_reference_agrees_with_python():
    source, compared = random.Random(1), 0
    functions = {name: getattr(math, name) for name in ("exp", "log", "sqrt", "tanh")}
    for text in (draw(kind, 3, source) for kind in "ifb" * 200):
        values = {name: source.randint(-9, 9) * (0.25 if TYPES[name] == "float" else 1) for name in TYPES}
        try:
            expected = eval(text, functions, values)
        except ZeroDivisionError:
            continue
        tree = parse(text, TYPES, "bool" if isinstance(expected, bool) else "float").to_json()
        found = evaluate_tree(tree, {name: torch.tensor(x) for name, x in values.items()}, torch.float64)
        assert float(found) == pytest.approx(float(expected), rel=1e-5, abs=1e-5), text
        compared += 1
    assert compared > 500


def test_alibi_converts_no_position_and_loads_no_slope_for_a_score():
    code = cuda.emit(DEFINITIONS[0])
    assert [value.type for value in code.row] == ["float", "int"]
    assert "op::to_float(op::subtract(row.value1, first_key))" in code.score and "at." not in code.score
