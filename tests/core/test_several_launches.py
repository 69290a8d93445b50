"""Calls of several operations on the CPU path. fake_gpu_launches_cases.py has them on the library."""

import pytest
import torch

import attngen
from attngen._core.several_launches import later, several_launches


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@several_launches
def step(q, k, k_cache, v_cache, lengths, doubled):
    table = ints([[0]])
    attngen.append_kv(k, k, k_cache, v_cache, table, ints([1]))
    out = attngen.paged_attention(q, k_cache, v_cache, table, lengths, causal=True)
    later(lambda: doubled.copy_(2 * out), doubled)
    return out


def arguments(length=1):
    q, k, *caches = (torch.randn(1, tokens, 1, 16).bfloat16() for tokens in (1, 1, 4, 4))
    return q, k, *caches, ints([length]), torch.zeros_like(q)


@pytest.mark.parametrize("compiled", [False, True])
def test_steps_run_in_order(compiled):
    _, k, *_, doubled = given = arguments()
    out = torch.compile(step, fullgraph=True, backend="aot_eager", disable=not compiled)(*given)
    assert torch.equal(out, k) and torch.equal(doubled, 2 * k)


def test_a_refusal_of_a_later_call_undoes_those_that_it_joined():
    first, second = arguments(), arguments(length=5)
    before = [tensor.clone() for tensor in (*first, *second)]
    with pytest.raises(ValueError, match="kv_lens"):
        several_launches(lambda: (step(*first), step(*second)))()
    assert all(map(torch.equal, (*first, *second), before))
    assert torch.equal(step(*first), first[1])


def test_each_step_tracks_gradients_as_where_it_was_called():
    q, k, *_ = arguments()

    @several_launches
    def both():
        with torch.no_grad():
            untracked = attngen.attention(q, k, k)
        return attngen.attention(q, k, k), untracked

    q.requires_grad_()
    assert [out.requires_grad for out in both()] == [True, False]
    assert torch.is_grad_enabled()
