"""Other libraries' calls. Each is imported only when asked for, as none is a dependency."""

import importlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.inputs import Cache
from benchmarks.timing import Call

PYTORCH_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}


def pytorch(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]

    def call() -> Tensor:
        with sdpa_kernel(PYTORCH_BACKENDS[name]):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped).transpose(
                1, 2
            )

    return call


def fa3_prefill(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Call:
    """Takes attngen's options. Of FlashAttention-3's two builds, one lacks softcap, and the other windows
    and fp16.
    """
    window = options.get("window")
    needs_other = window or q.dtype == torch.float16
    fa3 = importlib.import_module("flash_attn_interface" if needs_other else "fa3_fwd_interface")
    shared = {
        "causal": options["causal"],
        "softcap": options.get("softcap", 0.0),
        "window_size": window or (-1, -1),
    }
    if "cu_seqlens_q" not in options:
        return partial(fa3.flash_attn_func, q, k, v, **shared)
    offsets, longest = options["cu_seqlens_q"], options["max_seqlen_q"]
    return partial(fa3.flash_attn_varlen_func, q, k, v, offsets, offsets, longest, longest, **shared)


def flex_causal_alibi(q: Tensor, k: Tensor, v: Tensor, *, slopes: Tensor) -> Call:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    blocks = flex.create_block_mask(lambda b, h, i, j: i >= j, None, None, q.shape[2], k.shape[2], q.device)
    attend = torch.compile(flex.flex_attention, dynamic=False)

    def alibi(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return score - slopes[head] * (i - j).abs()

    return lambda: attend(q, k, v, alibi, blocks, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


def fa3_paged(q: Tensor, cache: Cache) -> Call:
    fa3 = importlib.import_module("flash_attn_interface")
    k, v, page_table, kv_lens = cache.arguments()
    attend = fa3.flash_attn_with_kvcache
    return partial(attend, q.to(k.dtype), k, v, page_table=page_table, cache_seqlens=kv_lens, causal=True)
