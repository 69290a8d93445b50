"""Gives a case the 8-bit scales and the approximations that its variant names, and makes their tensors."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.verifying.decks import Decks
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.placement import Placement
from attngen._families.attention.sage_scales import SageScales

_SAGE_BLOCKS = ((64, 64), (1, 1), (128, 16), (7, 100), (32, 257), (5000, 3))
_FACTORS = ((0.5, 0.5), (1e-30, 1e-30), (4.0, 4.0))


def with_precision(case: Case, variant: dict[str, Any], decks: Decks) -> Case:
    options: dict[str, Any] = {"fast_fp8": variant.get("fast_fp8", False)}
    if case.is_8_bit:
        options["cache_scales"] = decks.deal("cache_scales", (None, "one", "head", "sequence"))
        options["q_scales"] = decks.deal("q_scales", (None, "one", "head", "sequence"))
        options["q_scales_by_kv_head"] = decks.deal("q_scales_by_kv_head", (False, True, False))
        if not variant["quantized_output"]:
            options["out_dtype"] = decks.deal("wide out_dtype", ("same", "same", "fp16"))
    if variant.get("sage"):
        options["sage"] = decks.deal("sage", ("qkv", "qkv", "qkV", "q", "k", "V"))
        options["sage_block"] = decks.deal("sage_block", _SAGE_BLOCKS)
    if variant.get("skip_softmax"):
        options["skip_softmax"] = decks.deal("skip_softmax", _FACTORS)
    return case.but(**options)


def sage_scales(case: Case, queries: Placement, keys: Placement, random: torch.Generator) -> SageScales:
    """Around 1. A block with no token in use holds the filler."""
    q_block, k_block = case.sage_block
    q, k, v = None, None, None
    if "q" in case.sage:
        q = _by_block(queries, case.heads, q_block, case.filler, random)
    if "k" in case.sage:
        k = _by_block(keys, case.kv_heads, k_block, case.filler, random)
    if "v" in case.sage.lower():
        batch = (case.batch,) if "V" in case.sage else ()
        v = _around_one((*batch, case.kv_heads, (case.dim_v or case.dim) + 4), random)[..., :-4]
    return SageScales(q, k, v, case.sage_block)


def _by_block(tokens: Placement, heads: int, block: int, filler: float, random: torch.Generator) -> Tensor:
    *batch, length = tokens.shape
    blocks = -(-length // block)
    scales = torch.full((*batch, heads, blocks + 1), filler, device=random.device)
    used = (*tokens.used[:-1], tokens.used[-1] // block)
    scales.mT[used] = _around_one(scales.shape, random).mT[used]
    return scales[..., :-1]


def _around_one(shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    return 0.5 + torch.rand(shape, generator=random, device=random.device)
