"""The CPU path and the library refuse the same calls."""

import torch
from hypothesis import given, settings
from tests.support.parity import assert_same_verdict, spoiled_calls

from attngen import mla

FP8 = torch.float8_e4m3fn


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


SCALED = {"cache": ones(4, 16, 1, 576, dtype=FP8), "cache_scale": torch.ones(1)}
PAGED = SCALED | {"page_table": ints([0, 1], [2, 3]), "kv_lens": ints(5, 7)}
ATTENDING = {"scale": 0.1, "softcap": 2.0, "rope_dim": 64, "sinks": torch.ones(2), "return_softmax": "lse"}
DENSE = PAGED | ATTENDING | {"causal": True, "schedule": ints(0, 5, 10)}
RAGGED = {"cu_seqlens_q": ints(0, 1, 3)}
LISTS = {"indices": ints([0, 1], [2, 3], [4, -1]), "counts": ints(1, 2, 0)}
ROTATION = {
    "rope": (torch.ones(8, 32), torch.ones(8, 32)),
    "rope_interleaved": True,
    "positions": ints(0, 1, 2),
}
ROTATED = {"q_pe": ones(3, 2, 64), "q_pe_out": ones(3, 2, 64), "k_pe_out": ones(3, 64)}
TOKENS = {"latent": ones(3, 512), "k_pe": ones(3, 64)}
PROMPTS = {
    "q": ones(3, 2, 192),
    "up_projection": ones(512, 512),
    "scale": 0.1,
    "softcap": 2.0,
    "gapped": False,
    "max_seqlen_q": 2,
}
CALLS = [
    (mla.decode, DENSE | {"q": ones(2, 3, 2, 576), "out": ones(2, 3, 2, 512), "max_seqlen_q": None}),
    (mla.decode, DENSE | RAGGED | {"q": ones(3, 2, 576), "max_seqlen_q": 2}),
    (
        mla.sparse,
        SCALED
        | ATTENDING
        | LISTS
        | {"q": ones(3, 2, 576), "out": ones(3, 2, 512), "extra_cache": SCALED["cache"]}
        | {f"extra_{name}": value for name, value in LISTS.items()},
    ),
    (mla.schedule, {"kv_lens": ints(5, 7), "out": ints(0, 0, 0)}),
    (mla.load, PAGED | {"count": 5, "start": 1, "dtype": torch.bfloat16, "out": ones(5, 576)}),
    (mla.append, PAGED | TOKENS | RAGGED | ROTATION | ROTATED | {"q_lens": ints(1, 1)}),
    (mla.append, SCALED | TOKENS | {"slot_mapping": ints(0, -1, 9)}),
    (
        mla.prefill,
        PAGED
        | TOKENS
        | RAGGED
        | PROMPTS
        | {"budget": 5, "max_prefix_tokens": 9, "return_softmax": "lse", "out": ones(3, 2, 128)},
    ),
]
VALUE_ERRORS = (
    "must be in [",
    "needs to be at least",
    "offsets in",
    "rows of its own",
    "add up to",
    "but its request has",
)


@given(spoiled_calls(CALLS))
@settings(max_examples=400)
def test_a_spoiled_call_gets_one_verdict(library_dir, call):
    assert_same_verdict(*call, value_errors=VALUE_ERRORS)
