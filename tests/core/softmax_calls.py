"""A ragged call of each function that takes `softmax_out`. Its last row belongs to no sequence."""

from functools import partial
from operator import attrgetter

import torch

import attngen

ROWS = TOKENS, HEADS = 6, 4
NAMES = ["attention", "attention_qkv", "attention_kv", "paged_attention", "mla.decode", "mla.sparse"]
NAMES += ["mla.prefill", "mla.prefill with a prefix"]


def call_of(name, device, module=attngen):
    random = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=random).bfloat16().to(device)

    def ints(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    qkv, offsets = normal(TOKENS, 3, HEADS, 64), ints([0, 2, 5])
    table, lengths = ints([[0, 2], [1, 3]]), ints([20, 9])
    ragged, both = {"cu_seqlens_q": offsets, "max_seqlen_q": 3}, {"cu_seqlens_k": offsets}
    caches, rows, absorbed = normal(2, 4, 16, 2, 64), normal(4, 16, 1, 576), normal(*ROWS, 576)
    prompts = normal(*ROWS, 192), normal(TOKENS, 512), normal(TOKENS, 64), normal(HEADS * 256, 512) / 23
    prefix = {"cache": rows, "page_table": table, "kv_lens": lengths, "budget": 16}
    args, options = {
        "attention": (qkv.unbind(1), ragged | both),
        "attention_qkv": ([qkv], {"cu_seqlens": offsets}),
        "attention_kv": ([qkv[:, 0], qkv[:, 1:]], ragged | both),
        "paged_attention": ([qkv[:, 0], *caches, table, lengths], ragged | {"causal": True}),
        "mla.decode": ([absorbed, rows, table, lengths], ragged | {"causal": True}),
        "mla.sparse": ([absorbed, rows, ints([[3, 40, -1, -1]] * TOKENS)], {}),
        "mla.prefill": (prompts, ragged),
        "mla.prefill with a prefix": (prompts, ragged | prefix),
    }[name]
    return partial(attrgetter(name.split()[0])(module), *args, scale=0.05, **options)


def assert_is_filled(call, device):
    lse, heads_first, stats = (
        torch.full(shape, torch.nan, device=device) for shape in (ROWS, ROWS[::-1], (*ROWS, 2))
    )
    for mode, given in [("lse", lse), ("lse", heads_first.T), ("stats", stats)]:
        found = call(return_softmax=mode, softmax_out=given)
        assert found[1] is given and all(map(torch.equal, found, call(return_softmax=mode)))
