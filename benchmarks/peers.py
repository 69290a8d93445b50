"""Other libraries' calls. Each is imported only when asked for, as none is a dependency."""

import importlib
import importlib.util
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attngen._core.formats import FP8
from benchmarks.inputs import Cache
from benchmarks.timing import Call

PYTORCH_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "fa2": SDPBackend.FLASH_ATTENTION}


def pytorch(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, bias: Tensor | None = None) -> Call:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]

    def call() -> Tensor:
        with sdpa_kernel(PYTORCH_BACKENDS[name]):
            out = F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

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


def fa3_paged(q: Tensor, cache: Cache, **options: Any) -> Call:
    fa3 = importlib.import_module("flash_attn_interface")
    k, v, page_table, kv_lens = cache.arguments()
    options |= {"page_table": page_table, "cache_seqlens": kv_lens, "causal": True}
    return partial(fa3.flash_attn_with_kvcache, q.to(k.dtype), k, v, **options)


def fa3_cascade(q: Tensor, cache: Cache, prefix: int) -> Call:
    """For decode steps that all share `prefix` keys: a pass over those, one over the rest, and a merge."""
    attend = importlib.import_module("flash_attn_interface").flash_attn_with_kvcache
    k, v, table, kv_lens = cache.arguments()
    pages = prefix // k.shape[1]
    shared = {"page_table": table[:1, :pages].contiguous(), "cache_seqlens": kv_lens.new_full((1,), prefix)}
    own = {"page_table": table[:, pages:].contiguous(), "cache_seqlens": kv_lens - prefix}

    def call() -> Tensor:
        first, first_lse, *_ = attend(q.transpose(0, 1), k, v, return_softmax_lse=True, **shared)
        rest, rest_lse, *_ = attend(q, k, v, return_softmax_lse=True, **own)
        share = (first_lse[0].T - rest_lse[..., 0]).sigmoid().to(q.dtype)
        return torch.lerp(rest[:, 0], first[0], share[..., None])[:, None]

    return call


def vllm_fa3(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Call:
    """vLLM's build of FlashAttention-3, or a copy of that part of vLLM. Its FP8 sums stay accurate."""
    module = "vllm_fa3" if importlib.util.find_spec("vllm_fa3") else "vllm.vllm_flash_attn"
    attend = importlib.import_module(module).flash_attn_varlen_func
    if k.dtype == FP8:
        ones = torch.ones(len(options["cu_seqlens_q"]) - 1, k.shape[-2], device=k.device)
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
    out = torch.empty_like(q, dtype=torch.bfloat16)
    return partial(attend, q.to(k.dtype), k, v, out=out, fa_version=3, **options)
