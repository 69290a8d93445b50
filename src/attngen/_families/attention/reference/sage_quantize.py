"""Quantising q and k by block of tokens, and v by channel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen._core.arguments import Arguments
from attngen._core.checks import expect_tensors, require_tensor
from attngen._core.declared import checked
from attngen._core.formats import FP8, quantize
from attngen._core.page_map import as_bytes
from attngen._families.attention.reference.sage_usage import Usage, usage
from attngen._families.attention.reference.scales import by_token
from attngen._families.attention.sage_scales import SageScales, block_sizes, mark_as_codes
from attngen_families.attention.sage_quantize import SageQuantize

Quantized = tuple[Tensor, Tensor, Tensor, SageScales]

_LARGEST = {torch.int8: 127.0, FP8: 448.0}
_LEAST_MAGNITUDE = 2.0**-24


def sage_quantize(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.int8,
    block_size: tuple[int, int] = (64, 64),
    smooth_k: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_lens: Tensor | None = None,
    kv_starts: Tensor | None = None,
    kv_lens: Tensor | None = None,
) -> Quantized:
    """`attngen.sage_quantize` in plain PyTorch. Tokens that are not in use become 0."""
    arguments = new_arguments(**locals())
    fill(**arguments)
    return results_of(arguments)


def fill(**arguments: Any) -> None:
    call = checked(SageQuantize, arguments)
    batch, heads, kv_heads = call.size.batch, call.size.heads, call.size.kv_heads
    if call.size.dim == 0:
        raise ValueError("q must have at least one channel, got a head size of 0")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")
    queries, keys = usage(call)
    q, k, v = _in_use(call.q, queries), _in_use(call.k, keys), _in_use(call.v, keys)
    if call.smooth_k and batch:
        counts = _by_sequence(keys.used[..., None, None].double(), keys, batch, "sum")
        means = _by_sequence(k.double(), keys, batch, "sum") / counts.clamp(min=1)
        k = _in_use(k - means.float()[keys.sequences], keys)
    v_scales = _scales(_by_sequence(v.abs(), keys, batch, "amax"), FP8)
    results = (
        *_by_token_block(q, queries, call.q_out.dtype, call.q_token_block),
        *_by_token_block(k, keys, call.q_out.dtype, call.k_token_block),
        _codes(v, keys, FP8, v_scales[keys.sequences] if batch else None),
        v_scales,
    )
    targets = (
        call.q_out,
        call.q_token_scales,
        call.k_out,
        call.k_token_scales,
        call.v_out,
        call.v_channel_scales,
    )
    for target, result in zip(targets, results, strict=True):
        target.copy_(result)


def results_of(arguments: Arguments) -> Quantized:
    q, k, v = (arguments[f"{name}_out"] for name in "qkv")
    mark_as_codes(q)
    scales = arguments["q_token_scales"], arguments["k_token_scales"], arguments["v_channel_scales"]
    blocks = _stored_block(q, arguments["q_token_block"]), _stored_block(k, arguments["k_token_block"])
    return q, k, v, SageScales(*scales, blocks, bool(arguments.get("smooth_k")))


def new_arguments(
    q: Tensor, k: Tensor, v: Tensor, dtype: torch.dtype, block_size: tuple[int, int], **options: Any
) -> Arguments:
    """The operation's, with new tensors for its results."""
    expect_tensors(q=q, k=k, v=v)
    block_sizes("block_size", block_size)
    if dtype not in _LARGEST:
        raise ValueError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {dtype}")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.ndim not in (3, 4):
            raise ValueError(
                f"{name} must have shape [batch, tokens, heads, dim] or [tokens, heads, dim], "
                f"got {list(tensor.shape)}"
            )
    offsets = options.get("cu_seqlens_q")
    batch = len(q) if offsets is None else max(require_tensor("cu_seqlens_q", offsets).numel() - 1, 0)
    arguments = {"q": q, "k": k, "v": v, "v_out": v.new_empty(v.shape, dtype=FP8), **options}
    arguments["v_channel_scales"] = v.new_empty(batch, *v.shape[-2:], dtype=torch.float32)
    for name, x, block in zip("qk", (q, k), block_size, strict=True):
        *leading, tokens, heads, _ = x.shape
        blocks = (tokens + _stored_block(x, block) - 1) // _stored_block(x, block)
        arguments[f"{name}_out"] = x.new_empty(x.shape, dtype=dtype)
        arguments[f"{name}_token_scales"] = x.new_empty(*leading, heads, blocks, dtype=torch.float32)
        arguments[f"{name}_token_block"] = block
    return arguments


def _stored_block(x: Tensor, block: int) -> int:
    """How many tokens one stored scale stands for. A ragged tensor's blocks start wherever a request does."""
    return 1 if x.ndim == 3 else block


def _in_use(x: Tensor, tokens: Usage) -> Tensor:
    return x.float().masked_fill(~tokens.used[..., None, None], 0)


def _by_sequence(x: Tensor, tokens: Usage, batch: int, reduction: str) -> Tensor:
    rows, result = x.flatten(0, -3), x.new_zeros(batch, *x.shape[-2:])
    if batch == 0:
        return result
    return result.scatter_reduce(0, tokens.sequences.view(-1, 1, 1).expand_as(rows), rows, reduction)


def _by_token_block(x: Tensor, tokens: Usage, dtype: torch.dtype, block: int) -> tuple[Tensor, Tensor]:
    length, by_row = x.shape[-3], x.abs().amax(-1).mT
    block = min(block, max(length, 1))
    if x.ndim == 3:
        places = torch.arange(length, device=x.device)
        leaders = (places - (places - tokens.firsts) % block).expand_as(by_row)
        largest = torch.zeros_like(by_row).scatter_reduce(1, leaders, by_row, "amax").gather(1, leaders)
    else:
        by_row = pad(by_row, (0, -length % block))
        largest = torch.unflatten(by_row, -1, (by_row.shape[-1] // block, block)).amax(-1)
    scales = _scales(largest, dtype)
    return _codes(x, tokens, dtype, by_token(scales, _stored_block(x, block), length)), scales.contiguous()


def _codes(x: Tensor, tokens: Usage, dtype: torch.dtype, scales: Tensor | None) -> Tensor:
    return as_bytes(quantize(x, dtype, scales)[0]).masked_fill(~tokens.used[..., None, None], 0).view(dtype)


def _scales(magnitudes: Tensor, dtype: torch.dtype) -> Tensor:
    return magnitudes.clamp(min=_LEAST_MAGNITUDE) * (1 / _LARGEST[dtype])
