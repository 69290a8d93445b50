"""Variants on the CPU path, which needs no library."""

import json
import math
from pathlib import Path

import pytest
import torch
from tests.families.attention.variants.variants_library import SPEC, run_tests

import attngen
from attngen_generator.cli import report
from attngen_generator.plan.selection import plan_for


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    path.write_text(json.dumps(report.as_json(plan_for(str(SPEC), ["90"], [], []))))
    return path


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(2, 5, 4, 16), torch.randn(2, 9, 2, 16), torch.randn(2, 9, 2, 16)


def reals(source, **changes):
    arguments = {"warmth": 0.5, "gain": torch.rand(2), "focus": torch.rand(2, 5), "prior": torch.randn(2, 9)}
    return attngen.Variant("reals", source=source)(**arguments | changes)


def test_alibi_as_an_expression_is_the_built_in_one(source, qkv):
    slopes, options = torch.rand(4), {"causal": True, "softcap": 2.0, "window": (3, 0)}
    variant = attngen.Variant("alibi", source=source)(slope=slopes)
    expected = attngen.attention(*qkv, alibi_slopes=slopes, **options)
    torch.testing.assert_close(attngen.attention(*qkv, variant=variant, **options), expected)
    torch.testing.assert_close(attngen.reference.attention(*qkv, variant=variant, **options), expected)


def test_a_score_sees_the_capped_and_biased_one_and_each_array_s_element(source, qkv):
    q, k, v = qkv
    gain, focus, prior, bias = torch.rand(2), torch.rand(2, 5), torch.randn(2, 9), torch.randn(2, 4, 5, 9)
    variant = reals(source, gain=gain, focus=focus, prior=prior)
    out = attngen.attention(q, k, v, causal=True, softcap=3.0, bias=bias, variant=variant)
    for b, i, h in [(0, 0, 0), (1, 3, 2), (1, 4, 3)]:
        logits = []
        for j in range(4 + i + 1):
            score = 3 * math.tanh(q[b, i, h] @ k[b, j, h // 2] / 4 / 3) + bias[b, h, i, j]
            logits.append(
                gain[b] * (score / 0.5 if j >= 4 else score.clamp(-1.5, 2))
                + math.tanh(prior[b, j]) * focus[b, i] ** 0.5
                - math.log(1 + abs(4 + i - j)) / (2 + h)
            )
        torch.testing.assert_close(out[b, i, h], torch.stack(logits).softmax(0) @ v[b, : len(logits), h // 2])


def test_a_key_that_a_bias_hides_stays_hidden(source, qkv):
    q, k, v = qkv
    bias = torch.full((1, 1, 1, 9), -math.inf).index_fill(3, torch.tensor(6), 0)
    out = attngen.attention(q, k, v, bias=bias, variant=reals(source))  # which clamps the first scores
    torch.testing.assert_close(out, v[:, 6:7].repeat_interleave(2, dim=2).expand_as(out))


def test_a_ragged_call_reads_query_arrays_by_token(source, qkv):
    q, k, v = qkv
    shared = {"gain": torch.rand(2), "prior": torch.randn(1, 9)}
    focus, offsets = torch.rand(2, 5), torch.tensor([0, 5, 10], dtype=torch.int32)
    batched = attngen.attention(q, k, v, variant=reals(source, focus=focus, **shared))
    variant = reals(source, focus=focus.flatten(), **shared)
    ragged = attngen.attention(q.flatten(0, 1), k, v, cu_seqlens_q=offsets, variant=variant)
    torch.testing.assert_close(ragged, batched.flatten(0, 1))


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"heat": 1.0}, TypeError, "takes .*warmth"),
        ({"warmth": torch.ones(1)}, TypeError, "warmth must be a float"),
        ({"warmth": math.nan}, ValueError, "NaN"),
        ({"gain": 1.0}, TypeError, "gain must be a tensor"),
        ({"gain": torch.ones(3)}, ValueError, r"gain must have shape \[2\]"),
        ({"gain": torch.ones(2).double()}, ValueError, "gain must be torch.float32"),
        ({"prior": torch.ones(9)}, ValueError, "prior must have shape"),
        ({"prior": torch.ones(2, 7)}, ValueError, "prior must cover a sequence's 9 keys"),
    ],
)
def test_bad_arguments_are_refused(source, qkv, changes, error, complaint):
    with pytest.raises(error, match=complaint):
        attngen.attention(*qkv, variant=reals(source, **changes))


def test_a_variant_must_exist_and_be_called(source, qkv, tmp_path):
    with pytest.raises(attngen.NoKernelError, match="it has alibi, reals, documents"):
        attngen.Variant("alibis", source=source)
    with pytest.raises(TypeError, match="called with its arguments"):
        attngen.attention(*qkv, variant=attngen.Variant("alibi", source=source))
    with pytest.raises(ValueError, match="is not a manifest"):
        attngen.Variant("alibi", source=SPEC)
    (tmp_path / "manifest.json").write_text('{"variants": {"alibi": {"version": 2}}}')
    with pytest.raises(RuntimeError, match="in format 2"):
        attngen.Variant("alibi", source=tmp_path)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_follows_changing_scalars(source, qkv, backend):
    smooth, documents = (attngen.Variant(name, source=source) for name in ("reals", "documents"))
    floats = {"gain": torch.rand(2), "focus": torch.rand(2, 5), "prior": torch.randn(2, 9)}
    shapes = {"stride": [4], "phase": [2], "q_document": [2, 5], "k_document": [2, 9]}
    ints = {name: torch.randint(3, shape, dtype=torch.int32) for name, shape in shapes.items()}

    def attend(warmth, shared):
        variants = smooth(warmth=warmth, **floats), documents(shared=shared, **ints)
        return [attngen.attention(*qkv, variant=variant) for variant in variants]

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    for scalars in [(0.5, 2), (1.5, 3), (0.75, 6)]:
        torch.testing.assert_close(compiled(*scalars), attend(*scalars), rtol=0, atol=0)


def test_a_library_with_variants():
    run_tests(Path(__file__).with_name("library_cases.py"), 90)
