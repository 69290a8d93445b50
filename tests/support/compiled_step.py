"""One function that takes in every operation, since compiling is slow, and checks of it for any device."""

import contextlib

import torch
from torch.fx.experimental import _config as shapes
from torch.utils._pytree import tree_map_only

import attngen
from attngen._core.old_operation import Operation

HEADS, KV_HEADS, DIM = 8, 2, 64
OPERATORS = {"attention", "append_kv", "rotate", "move_kv", "merge"}


def step(qkv, kv, k_cache, v_cache, page_table, kv_lens, prefix_lens, accepted, rope):
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=-2)
    q = attngen.append_kv(k, v, k_cache, v_cache, page_table, kv_lens, q=q, rope=rope)
    parts = [
        attngen.paged_attention(q, k_cache, v_cache, page_table, kv_lens, causal=True, return_softmax="lse"),
        attngen.attention(attngen.rope.rotate(q, rope, accepted), k, v, softcap=2.0, return_softmax="lse"),
        attngen.attention_qkv(qkv, kv_heads=KV_HEADS, causal=True, return_softmax="lse"),
        attngen.attention_kv(q, kv, window=(20, 1), return_softmax="lse"),
    ]
    attngen.move_kv([k_cache, v_cache], page_table, prefix_lens, accepted)
    return attngen.merge([part[0] for part in parts], [part[1] for part in parts])


def arguments(batch, tokens, device, pages=100):
    """The caches are two halves of one layer in a pool, as engines keep them."""
    torch.manual_seed(batch)

    def randn(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    def numbers(count):
        return torch.arange(count, dtype=torch.int32, device=device)

    qkv, kv = randn(batch, tokens, HEADS + 2 * KV_HEADS, DIM), randn(batch, tokens + 30, 2, KV_HEADS, DIM)
    caches = randn(3, 2, pages, 16, KV_HEADS, DIM)[1 + batch % 2].unbind()
    table = (numbers(batch) * 5)[:, None] + numbers(5)
    prefixes, accepted = numbers(batch) % 9, numbers(tokens).flip(0).repeat(batch, 1)
    rope = attngen.rope.plain(32, 80, device=device)
    return qkv, kv, *caches, table, prefixes + tokens, prefixes, accepted, rope


@contextlib.contextmanager
def compiling_only_if(first):
    """Sizes that happen to be equal in the first call are not taken for one."""
    with (
        shapes.patch(use_duck_shape=False),
        torch.compiler.set_stance("default" if first else "fail_on_recompile"),
    ):
        yield


def check_one_graph(compiled, device, pages=100):
    for index, (batch, tokens) in enumerate([(3, 7), (2, 4), (17, 45)]):
        traced, eager = (arguments(batch, tokens, device, pages) for _ in range(2))
        with compiling_only_if(index == 0):
            found = compiled(*traced)
        torch.testing.assert_close((found, traced), (step(*eager), eager), rtol=0, atol=0)
        assert traced[2]._base.equal(eager[2]._base)


def check_operators(device, monkeypatch):
    calls, run = {}, Operation.run

    def record(operation, values, workspace=None, backend=None):
        whole = tuple(operation._named(*values))  # with the rare arguments, which a call may leave out
        calls.setdefault(operation._name, (*tree_map_only(torch.Tensor, torch.clone, whole), None, 0))
        run(operation, values, workspace, backend)

    with monkeypatch.context() as patch:
        patch.setattr(Operation, "run", record)
        step(*arguments(3, 7, device))
    assert calls.keys() == OPERATORS
    for name, values in calls.items():
        assert set(torch.library.opcheck(getattr(torch.ops.attngen, name), values).values()) == {"SUCCESS"}
