"""What Transformers carries from a model's mask function to its layers, in place of a mask tensor."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers import masking_utils

from attngen.integrations import _layouts, _spans
from attngen.integrations._layouts import Batched, Layout, Reach
from attngen.integrations._spans import Spans

_Result = TypeVar("_Result")

_HIDDEN = -1e4  # models hide keys with -inf, the dtype's least value, or a number such as this
_NOT_A_TENSOR = (
    "This model works on its attention mask by itself, rather than pass it to the attention function, so it "
    'cannot run with attn_implementation="attngen".'
)


class Pattern:
    """No tensor, so that a model that would add it to its scores fails rather than go wrong."""

    ndim = 4  # tells Transformers that the mask is ready

    def __init__(
        self, shape: tuple[int, ...], reach: Reach, spans: Spans, layout: Layout, padded: bool
    ) -> None:
        self.shape, self.reach, self.spans, self.layout, self.padded = shape, reach, spans, layout, padded
        self.is_bias = False  # it stands for a tensor that must be added to the scores as well
        self.whole: Pattern | None = None  # that of which it has the last queries
        self.known: dict[str, tuple[object, Any]] = {}

    def once(self, topic: str, source: object, work_out: Callable[[], _Result]) -> _Result:
        """What follows from `source`, which only the first layer that brings it works out."""
        if topic not in self.known or self.known[topic][0] is not source:
            self.known[topic] = source, work_out()
        result: _Result = self.known[topic][1]
        return result

    def split(self, starts: Tensor) -> "Pattern":
        """For packed sequences. `starts` marks the queries that begin a further one."""
        layout, spans = _layouts.split(self.layout, self.spans, self.reach, starts.to(self.spans.own.device))
        return Pattern(self.shape, self.reach, spans, layout, self.padded)

    def last(self, queries: int) -> "Pattern":
        if queries >= self.shape[2]:
            return self

        def cut() -> Pattern:
            layout, spans = _layouts.last(self.layout, self.spans, queries)
            part = Pattern((*self.shape[:2], queries, self.shape[3]), self.reach, spans, layout, self.padded)
            part.whole = self.whole or self
            return part

        return self.once(f"last {queries}", None, cut)

    def unshifted(self) -> Batched:
        return self.once("unshifted", None, lambda: _layouts.unshifted(self.layout, self.spans))

    def contiguous(self) -> "Pattern":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} It asked for `{name}`.")

    def __getitem__(self, index: Any) -> "Pattern":
        """Layers that share earlier ones' keys need only the last queries, and cut the mask down to those."""
        if isinstance(index, tuple) and len(index) == 4 and all(isinstance(part, slice) for part in index):
            kept = [range(size)[part] for size, part in zip(self.shape, index, strict=True)]
            batch, heads, queries, keys = map(range, self.shape)
            if (count := len(kept[2])) and kept == [batch, heads, queries[-count:], keys]:
                return self.last(count)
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
    attention_mask: Tensor | Pattern | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Pattern | Tensor:
    """The mask function. `attention_mask` marks real tokens, and `mask_function` has all else."""
    if isinstance(attention_mask, Pattern):  # `generate` made it ahead, for a static cache
        return attention_mask
    if getattr(hints.get("config"), "index_topk", None):  # models with an indexer compute with their mask
        sizes: dict[str, Any] = {"batch_size": batch_size, "q_length": q_length, "kv_length": kv_length}
        place: dict[str, Any] = {"q_offset": q_offset, "kv_offset": kv_offset, "device": device}
        return masking_utils.eager_mask(
            mask_function=mask_function,
            attention_mask=attention_mask,
            use_vmap=use_vmap,
            **sizes,
            **place,
            **hints,
        )
    shape, padded = (batch_size, 1, q_length, kv_length), attention_mask is not None
    own = torch.arange(q_length, device=device) + (q_offset - kv_offset)
    is_causal = mask_function is masking_utils.causal_mask_function
    if is_causal or mask_function is masking_utils.bidirectional_mask_function:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        if real is None:
            real = torch.ones(1, kv_offset + kv_length, dtype=torch.bool, device=device)
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, kv_length)
        reach, spans = Reach(right=0 if is_causal else None), _spans.of_padding(real, own, is_causal)
        fills_cache = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        if padded:
            layout = _layouts.fit(spans, reach) or (
                _layouts.causal(spans, real) if is_causal else _layouts.packed(spans, [real[:, None, None]])
            )
        else:
            layout = _layouts.causal(spans, None) if is_causal and not fills_cache else Batched(reach)
        return Pattern(shape, reach, spans, layout, padded)

    def parts() -> Iterator[Tensor]:
        for start, size in _spans.pieces(batch_size, q_length, kv_length):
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
            yield dense

    if "allow_is_bidirectional_skip" in hints:
        reach = Reach(local_size, local_size)
    else:
        reach = Reach(None if local_size is None else local_size - 1, 0)
    spans = _spans.of_dense(parts(), own, kv_length)
    return Pattern(shape, reach, spans, _layouts.fit(spans, reach) or _layouts.packed(spans, parts()), padded)


def with_selection(mask: Pattern | Tensor | None, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Hides the keys that `indices` does not list. Some releases have done so already, and some have not."""
    batch, _, queries, keys = shape
    if indices.shape[:-1] != (batch, queries) or not isinstance(mask, Tensor):
        raise ValueError(
            f"`indices` must have shape [{batch}, {queries}, n] and come with a 4D attention_mask, got "
            f"{list(indices.shape)} and {type(mask).__name__}"
        )
    columns = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)  # a spare one
    unlisted = indices.new_ones(batch, queries, keys + 1, dtype=torch.bool).scatter_(2, columns, False)
    hidden = unlisted[:, None, :, :keys]
    return torch.where(hidden, -torch.inf, mask) if mask.is_floating_point() else mask & ~hidden


# For each mask tensor in use: what was made of it, and the layers that have had it since.
_converted = WeakIdKeyDictionary()


def convert(tensor: Tensor, shape: tuple[int, ...], layer: object) -> Pattern:
    """From a caller's own 4D mask. A layer that comes again begins a new pass, which reads it anew."""
    if torch.compiler.is_compiling():
        return _from_tensor(tensor, shape)
    state = shape, None if tensor.is_inference() else tensor._version
    known_state, pattern, layers = _converted.get(tensor, (None, None, set()))  # type: ignore[no-untyped-call]
    if known_state != state or id(layer) in layers:
        pattern, layers = _from_tensor(tensor, shape), set()
        _converted[tensor] = state, pattern, layers
    layers.add(id(layer))
    assert isinstance(pattern, Pattern)
    return pattern


def _from_tensor(tensor: Tensor, shape: tuple[int, ...]) -> Pattern:
    batch, _, queries, keys = shape
    is_float, can_wait = tensor.is_floating_point(), _layouts.can_wait(tensor)
    if not is_float and tensor.dtype != torch.bool:
        raise ValueError(f"attention_mask must be bool or floating-point if it is 4D, got {tensor.dtype}")
    visible = (tensor <= _HIDDEN).logical_not() if is_float else tensor
    heads, every = tensor.shape[1], visible.expand(batch, -1, queries, keys)
    parts = (every.narrow(2, *piece).any(1, keepdim=True) for piece in _spans.pieces(batch, queries, keys))
    spans = _spans.of_dense(parts, torch.arange(keys - queries, keys, device=tensor.device), keys)
    reach = Reach(right=0) if can_wait and (spans.stop <= spans.own + 1).all() else Reach()
    layout = _layouts.fit(spans, reach) if heads == 1 else None
    layout = layout or _layouts.packed(spans, [visible.expand(-1, -1, -1, keys)])
    pattern = Pattern(shape, reach, spans, layout, padded=True)
    pattern.is_bias = is_float and (not can_wait or bool((visible & (tensor != 0)).any()))
    return pattern
