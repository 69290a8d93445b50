"""What Transformers carries from a model's mask function to its layers, in place of a mask tensor."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils

from attngen.integrations import _layouts, _spans
from attngen.integrations._layouts import Band, Layout, Reach
from attngen.integrations._spans import Spans

_ELEMENTS_AT_ONCE = 1 << 26  # of a mask that has to be evaluated in full
_NOT_A_TENSOR = (
    "This model works on its attention mask by itself, rather than pass it to the attention function, so it "
    'cannot run with attn_implementation="attngen".'
)


class Mask:
    """No tensor, so that a model that would add it to its scores fails rather than go wrong."""

    ndim = 4  # tells Transformers that the mask is ready

    def __init__(
        self, shape: tuple[int, ...], reach: Reach, spans: Spans, layout: Layout, padded: bool
    ) -> None:
        self.shape, self.reach, self.spans, self.layout, self.padded = shape, reach, spans, layout, padded
        self.split_by: Tensor | None = None
        self.split_layout = layout

    def split(self, source: Tensor, find_starts: Callable[[], Tensor]) -> Layout:
        """The layout for packed sequences, which is worked out for the first layer that brings `source`."""
        if self.split_by is not source:
            starts = find_starts().to(self.spans.own.device)
            self.split_layout = _layouts.choose(self.spans.split_at(starts), self.reach)
            self.split_by = source
        return self.split_layout

    def contiguous(self) -> "Mask":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} It asked for `{name}`.")

    def __getitem__(self, index: object) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(_NOT_A_TENSOR)


def make(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    """The mask function. `attention_mask` marks real tokens, and `mask_function` has all else."""
    if isinstance(attention_mask, Mask):  # `generate` made it ahead, for a static cache
        return attention_mask
    is_causal = mask_function is masking_utils.causal_mask_function
    is_full = mask_function is masking_utils.bidirectional_mask_function
    if is_full or "allow_is_bidirectional_skip" in hints:
        reach = Reach(local_size, local_size)
    else:
        reach = Reach(None if local_size is None else local_size - 1, 0)
    own = torch.arange(q_length, device=device) + (q_offset - kv_offset)

    def blocks() -> Iterator[Tensor]:
        for start, size in _query_blocks(batch_size, q_length, kv_length):
            dense: Any = masking_utils.sdpa_mask(
                batch_size=batch_size,
                q_length=size,
                kv_length=kv_length,
                q_offset=q_offset + start,  # type: ignore[arg-type]
                kv_offset=kv_offset,
                mask_function=mask_function,
                attention_mask=attention_mask,
                allow_is_causal_skip=False,
                use_vmap=use_vmap,
                device=device,
            )
            yield dense[:, 0]

    if is_causal or is_full:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if real is None:
            real = torch.ones(1, kv_offset + kv_length, dtype=torch.bool, device=device)
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, kv_length)
        spans = _spans.of_padding(real, own, is_causal)
    else:
        spans = _spans.of_dense(blocks(), own)

    padded = attention_mask is not None
    fills_cache = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    is_plain = not padded and local_size is None and (is_full or (is_causal and fills_cache))
    layout = Band(reach) if is_plain else _layouts.choose(spans, reach)
    return Mask((batch_size, 1, q_length, kv_length), reach, spans, layout, padded)


# For each mask tensor in use: what was made of it, and the layers that have had it since.
_converted = WeakIdKeyDictionary()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def convert(tensor: Tensor, shape: tuple[int, ...], layer: object) -> Mask:
    """From a caller's own 4D mask. A layer that comes again begins a new pass, which reads it anew."""
    state = shape, None if tensor.is_inference() else tensor._version
    known_state, mask, layers = _converted.get(tensor, (None, None, set()))  # type: ignore[no-untyped-call]
    if known_state != state or id(layer) in layers:
        mask, layers = _from_tensor(tensor, shape), set()
        _converted[tensor] = state, mask, layers
    layers.add(id(layer))
    assert isinstance(mask, Mask)
    return mask


def _from_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Mask:
    batch, _, queries, keys = shape
    sizes = zip(tensor.shape, shape, strict=False)
    if tensor.ndim != 4 or any(size not in (1, needed) for size, needed in sizes):
        raise ValueError(
            f"attention_mask must broadcast to {list(shape)}, as attngen has one mask for all heads, "
            f"got {list(tensor.shape)}"
        )
    if tensor.dtype != torch.bool:
        # Models hide keys with -inf, the dtype's least value, or a number such as -10000.
        if not tensor.is_floating_point() or not ((tensor == 0) | (tensor <= -1e4)).all():
            raise ValueError(
                "attention_mask must be bool, or hold only 0 and -10000 or less: attngen adds no bias"
            )
        tensor = tensor == 0
    visible = tensor[:, 0].expand(batch, queries, keys)
    own = torch.arange(keys - queries, keys, device=tensor.device)
    spans = _spans.of_dense((visible.narrow(1, *block) for block in _query_blocks(batch, queries, keys)), own)
    reach = Reach() if (spans.stop > own + 1).any() else Reach(right=0)
    return Mask(shape, reach, spans, _layouts.choose(spans, reach), padded=True)


def _query_blocks(batch: int, queries: int, keys: int) -> list[tuple[int, int]]:
    """Each one's start and size. A compiler fuses the mask away, and needs no blocks."""
    if torch.compiler.is_compiling():
        return [(0, queries)]
    size = max(1, _ELEMENTS_AT_ONCE // (batch * keys))
    return [(start, min(size, queries - start)) for start in range(0, queries, size)]
