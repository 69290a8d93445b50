"""What passes between the stages of a layer."""

from typing import TYPE_CHECKING, NamedTuple, TypedDict

import torch
from torch import Tensor

from attngen._core.formats import quantize_fp8
from attngen._core.several_launches import later

if TYPE_CHECKING:
    from attngen._families.attention.options import Softmax


class Prepared(NamedTuple):
    """The result of `preprocess`: all that a kernel needs besides the batch."""

    prompt_q: Tensor | None  # [prompt_tokens, heads, dim]
    generation_q: Tensor | None  # [generating, generation_tokens, heads, dim]
    k_cache: Tensor  # or the latent cache
    v_cache: Tensor | None = None
    k_block_scales: Tensor | None = None
    v_block_scales: Tensor | None = None
    latent: Tensor | None = None  # of the prompts' tokens, like k_pe, if their queries are not absorbed
    k_pe: Tensor | None = None
    compressed_cache: Tensor | None = None
    chosen: Tensor | None = (
        None  # an indexer's slots, [tokens, topk], or its blocks, [tokens, kv_heads, topk]
    )


class AttendOptions(TypedDict, total=False):
    return_softmax: "Softmax | None"
    out_block_scales: Tensor | None
    skip_counts: Tensor | None
    bias: Tensor | None
    key_blocks: Tensor | None
    key_block_size: int | None
    indices: Tensor | None
    counts: Tensor | None
    extra_cache: Tensor | None
    extra_indices: Tensor | None
    extra_counts: Tensor | None


SPARSE_OPTIONS = ("indices", "counts", "extra_cache", "extra_indices", "extra_counts")


def to_fp8(q: Tensor, scale: Tensor, out: Tensor) -> Tensor:
    """`scale` is one value, or one for each group of heads."""
    groups = torch.unflatten(q, -2, (scale.numel(), -1))
    later(lambda: out.copy_(quantize_fp8(groups, scale.view(-1, 1, 1)).flatten(-3, -2)))
    return out
