"""The attention entry points. They compute in float32, or in float64 for float64 queries."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.formats import quantize
from attngen._families.attention.mask import Mask
from attngen._families.attention.options import Factors, Window
from attngen._families.attention.outputs import Result, checked_softmax_out
from attngen._families.attention.reference.checks import check
from attngen._families.attention.reference.evaluate import evaluate
from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.scales import check_scales
from attngen._families.attention.reference.sequences import owned_rows, query_spans
from attngen._families.attention.reference.variant import check_variant
from attngen._families.attention.sage_scales import SageScales
from attngen._families.attention.variant import BoundVariant


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    query_distance_bias: Tensor | None = None,
    variant: BoundVariant | None = None,
    dropout: float | None = None,
    dropout_seed: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sage: SageScales | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    out_block_scales: Tensor | None = None,
    fast_fp8: bool = False,
    skip_softmax: Factors | None = None,
    skip_counts: Tensor | None = None,
    return_softmax: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> Result:
    """`attngen.attention` in plain PyTorch."""
    return run(Problem(**locals()))


def attention_qkv(
    qkv: Tensor, *, kv_heads: int | None = None, cu_seqlens: Tensor | None = None, **options: Any
) -> Result:
    """`attngen.attention_qkv` in plain PyTorch. The other options are those of `attention`."""
    leading = ("batch", "tokens") if cu_seqlens is None else ("tokens",)
    if kv_heads is None:
        q, k, v = _unstack("qkv", qkv, leading, 3)
    else:
        if qkv.ndim != len(leading) + 2 or not 0 < 3 * kv_heads <= qkv.shape[-2]:
            raise ValueError(
                f"qkv has shape {list(qkv.shape)}, but with kv_heads={kv_heads} it needs "
                f"[{', '.join(leading)}, heads + 2 * kv_heads, dim]"
            )
        q, k, v = qkv.tensor_split([-2 * kv_heads, -kv_heads], dim=-2)
    return attention(q, k, v, cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, **options)


def attention_kv(q: Tensor, kv: Tensor, **options: Any) -> Result:
    """`attngen.attention_kv` in plain PyTorch. The options are those of `attention`."""
    leading = ("batch", "tokens") if options.get("cu_seqlens_k") is None else ("tokens",)
    k, v = _unstack("kv", kv, leading, 2)
    return attention(q, k, v, **options)


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    chunk_size: int | None = None,
    key_ranges: Tensor | None = None,
    mask: Mask | None = None,
    bias: Tensor | None = None,
    distance_bias: Tensor | None = None,
    query_distance_bias: Tensor | None = None,
    variant: BoundVariant | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_block_scales: Tensor | None = None,
    v_block_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_scale: Tensor | None = None,
    out_block_scales: Tensor | None = None,
    tree_mask: Tensor | None = None,
    cache_indirection: Tensor | None = None,
    kept_tokens: int | None = None,
    ring_size: int | None = None,
    key_blocks: Tensor | None = None,
    query_key_blocks: Tensor | None = None,
    key_block_size: int | None = None,
    shared_prefixes: Tensor | None = None,
    fast_fp8: bool = False,
    skip_softmax: Factors | None = None,
    skip_counts: Tensor | None = None,
    return_softmax: str | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> Result:
    """`attngen.paged_attention` in plain PyTorch."""
    arguments = dict(locals())
    for name in ("page_table", "kv_lens"):
        if arguments[name] is None:
            raise TypeError(f"{name} must be a tensor, not None")
    return run(Problem(k=arguments.pop("k_cache"), v=arguments.pop("v_cache"), **arguments))


def _unstack(name: str, stacked: Tensor, leading: tuple[str, ...], count: int) -> tuple[Tensor, ...]:
    if stacked.ndim != len(leading) + 3 or stacked.shape[-3] != count:
        needed = f"[{', '.join(leading)}, {count}, heads, dim]"
        raise ValueError(f"{name} has shape {list(stacked.shape)}, but needs {needed}")
    return stacked.unbind(-3)


def run(problem: Problem) -> Result:
    check(problem)
    check_variant(problem)
    check_scales(problem)
    q, softmax_out = problem.q, problem.softmax_out
    if softmax_out is not None:
        checked_softmax_out(softmax_out, q.shape[:-1], problem.return_softmax)
    result = evaluate(problem, torch.promote_types(problem.wide_dtype, torch.float32))
    stored, block_scales = quantize(
        result.out.to(problem.wide_dtype), problem.result_dtype, problem.out_scale
    )
    if problem.out is None:
        out = torch.unflatten(stored, 0, q.shape[:-2])
        out = out if out.dtype == problem.result_dtype else out.view(problem.result_dtype)
    else:
        if problem.clears_unused_out and problem.cu_seqlens_q is not None:
            problem.out.view(torch.uint8).zero_()
        out = fill_owned_rows(problem, problem.out, stored)
    if problem.out_block_scales is not None and block_scales is not None:
        fill_owned_rows(problem, problem.out_block_scales, block_scales)
    if not problem.return_softmax:
        return out
    softmax = torch.unflatten(result.softmax(problem.return_softmax), 0, q.shape[:-2])
    return out, softmax if softmax_out is None else softmax_out.copy_(softmax)


def fill_owned_rows(problem: Problem, target: Tensor, rows: Tensor) -> Tensor:
    """Copies `rows` into the caller's tensor, but for ragged rows that belong to no sequence."""
    view = target
    if target.element_size() == 1:
        view, rows = target.view(torch.uint8), rows.view(torch.uint8)
    if problem.cu_seqlens_q is None:
        view.copy_(rows.view(view.shape))
    else:
        owned = owned_rows(query_spans(problem))
        view[owned] = rows[owned]
    return target
