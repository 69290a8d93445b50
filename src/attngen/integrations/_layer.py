"""The attention function that a Transformers layer calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.output_capturing import _active_collector

from attngen._core.checks import LARGEST_INT
from attngen.integrations import _batching, _layouts, _masks, _packing
from attngen.integrations._layouts import Batched, Layout, Ragged, Reach
from attngen.integrations._masks import Pattern

_CHANNEL_MULTIPLE = 8  # 16 bytes

# Models hand their own arguments on to every layer. These have no bearing on attention's result.
_IRRELEVANT = frozenset(
    (
        *("use_cache", "cache_position", "position_embeddings", "token_type_ids", "mm_token_type_ids"),
        *(
            "output_hidden_states",
            "output_router_logits",
            "return_shared_kv_states",
            "return_dict",
            "logits_to_keep",
        ),
        *("input_ids", "labels", "shift_labels", "num_items_in_batch"),
        *("max_length_q", "max_length_k", "seq_idx", "deterministic"),
        *("interpolate_pos_encoding", "image_sizes", "encoder_hidden_states", "encoder_attention_mask"),
    )
)
_REASONS = {
    "output_attentions": "never forms the attention weights",
    "head_mask": "cannot scale the attention weights",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Pattern | Tensor | None = None,
    dropout: float | None = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    attngen_position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim] and no weights."""
    # A model may be asked for the weights in its config, or keep that keyword from its layers.
    asked_for = _active_collector.get() or ()  # type: ignore[no-untyped-call]
    if any(name.endswith("attentions") for name in asked_for):
        others["output_attentions"] = True
    layout: Layout | None = None
    if "write_index" in others:
        if indices is not None or position_bias is not None:
            raise ValueError(
                "attngen has no continuous batching for models with `indices` or a position_bias"
            )
        key, value, layout = _batching.read_step(module, key, value, cu_seq_lens_q, cu_seq_lens_k, others)
    _refuse_others(others)
    batch, dtype = max(query.shape[0], key.shape[0]), _working_dtype(query)
    q, k, v = (_token_major(x, batch, dtype) for x in (query, key, value))
    shape = batch, 1, q.shape[1], k.shape[1]

    for name, tensor in (("attention_mask", attention_mask), ("position_bias", position_bias)):
        if isinstance(tensor, Tensor):
            _check_broadcasts(name, tensor, (batch, q.shape[2], *shape[2:]))
    if indices is not None:
        attention_mask = _masks.with_selection(attention_mask, indices, shape)

    # As in eager attention, a mask has the last word on causality and windows.
    if layout is not None:
        bias = None
    elif attention_mask is None:
        if position_bias is not None and cu_seq_lens_q is not None:
            raise ValueError("position_bias with cu_seq_lens_q needs an attention_mask")
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        layout = _unmasked_layout(shape, bool(is_causal), sliding_window, cu_seq_lens_q, cu_seq_lens_k)
        bias = _readable(position_bias, q, k)
    else:
        if isinstance(attention_mask, Pattern):
            pattern, addend = attention_mask, None
        else:
            pattern = _masks.convert(attention_mask, shape, module)
            addend = _readable(attention_mask, q, k) if pattern.is_bias else None
        if position_bias is not None and position_bias.requires_grad:  # a kept copy may be in no graph
            bias = _readable(position_bias, q, k)
        else:
            bias = pattern.once("bias", position_bias, lambda: _readable(position_bias, q, k))
        bias = addend if bias is None else bias if addend is None else bias.float() + addend
        if pattern.shape != shape:
            raise ValueError(
                f"attention_mask was made for {list(pattern.shape)}, and the layer has {list(shape)}"
            )
        pattern = pattern.whole or pattern  # only all of the queries show where sequences begin
        # Beside a mask that is not causal, a layer's own positions may be a patch's, or cross attention's.
        if pattern.reach.right != 0:
            position_ids = attngen_position_ids if pattern.shape[2] == shape[3] else None
        elif position_ids is None:
            position_ids = attngen_position_ids
        pattern = _with_sequences(pattern, position_ids, cu_seq_lens_q, cu_seq_lens_k).last(shape[2])
        layout = pattern.layout if bias is None else pattern.unshifted()

    sinks = sinks if s_aux is None else s_aux
    options = {
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "softcap": softcap,
        "sinks": None if sinks is None else sinks.float(),
        "bias": bias,
        "dropout": dropout if dropout and module.training else None,
    }
    out = layout.attend(q, k, v, options)
    return out if out.shape[3] == value.shape[3] else out[..., : value.shape[3]].contiguous(), None


def _refuse_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is not None and value is not False and name not in _IRRELEVANT:
            reason = _REASONS.get(name, "does not know what it would do to the result")
            raise ValueError(
                f"The model passes `{name}` to its attention, and attngen {reason}. Leave it out, or use "
                'attn_implementation="eager".'
            )


def _working_dtype(query: Tensor) -> torch.dtype:
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    if query.is_cuda and dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(
            f"attngen's kernels take float16 or bfloat16, and the model's attention is in {dtype}. Load the "
            "model with dtype=torch.bfloat16, or run it under torch.autocast."
        )
    return dtype


def _token_major(x: Tensor, batch: int, dtype: torch.dtype) -> Tensor:
    """A view, unless the kernels could not read that."""
    x = x.transpose(1, 2).to(dtype)
    if spare := -x.shape[3] % _CHANNEL_MULTIPLE:
        x = pad(x, (0, spare))
    *outer, last = x.stride()
    if last != 1 or any(stride % _CHANNEL_MULTIPLE for stride in outer):
        x = x.contiguous()
    return x if x.shape[0] == batch else x.expand(batch, -1, -1, -1)


def _check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.ndim != 4 or any(size not in (1, full) for size, full in zip(tensor.shape, shape, strict=True)):
        raise ValueError(f"{name} must broadcast to {list(shape)} from 4 axes, got {list(tensor.shape)}")


def _readable(bias: Tensor | None, q: Tensor, k: Tensor) -> Tensor | None:
    """The bias itself, unless the kernels could not read that."""
    if bias is None:
        return None
    bias = bias.to(q.device, q.dtype if bias.dtype == q.dtype else torch.float32)
    bias = bias.expand(-1, -1, -1, k.shape[1])
    return bias if bias.stride(3) == 1 else bias.contiguous()


def _unmasked_layout(
    shape: tuple[int, ...],
    is_causal: bool,
    window: int | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
) -> Layout:
    if window is not None and not isinstance(window, int):
        raise ValueError(f"sliding_window must be an int when there is no attention_mask, got {window!r}")
    side = None if window is None else window - 1
    reach = Reach(side, 0 if is_causal else side)
    if q_offsets is not None:
        return Ragged(reach, q_offsets, q_offsets if k_offsets is None else k_offsets)
    _, _, queries, keys = shape
    if not reach.is_full() and queries != 1 and queries != keys:
        raise ValueError(f"attention_mask is needed to tell where {queries} queries stand among {keys} keys")
    return Batched(reach)


def _with_sequences(
    pattern: Pattern, positions: Tensor | None, q_offsets: Tensor | None, k_offsets: Tensor | None
) -> Pattern:
    """Keeps packed sequences apart."""
    batch, _, queries, _ = pattern.shape
    if q_offsets is not None:
        return pattern.once("split", q_offsets, lambda: _split_at_offsets(pattern, q_offsets, k_offsets))
    # Transformers puts packed sequences into the mask only if there is no cache, and by default there is one.
    may_be_packed = queries > 1 and not pattern.padded
    if may_be_packed and positions is not None and positions.ndim == 2 and positions.shape[1] == queries:
        return pattern.once(
            "split", positions, lambda: pattern.split(_packing.starts(positions).expand(batch, -1))
        )
    return pattern


def _split_at_offsets(pattern: Pattern, q_offsets: Tensor, k_offsets: Tensor | None) -> Pattern:
    batch, _, queries, keys = pattern.shape
    k_offsets = q_offsets if k_offsets is None else k_offsets
    if queries != keys or q_offsets.shape != k_offsets.shape:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be equal, with no tokens in the cache")
    tokens, can_wait = batch * queries, _layouts.can_wait(q_offsets)
    inside = q_offsets.long().clamp(0, tokens).cummax(0).values
    is_bad = ((inside != q_offsets) | (inside != k_offsets)).any()
    if can_wait and is_bad:
        raise ValueError(
            f"cu_seq_lens_q and cu_seq_lens_k must be equal, and ascend from 0 to at most {tokens}, got "
            f"{q_offsets.tolist()} and {k_offsets.tolist()}"
        )
    starts = torch.zeros(tokens + 1, dtype=torch.bool, device=q_offsets.device)
    split = pattern.split(starts.index_fill_(0, inside, True)[:tokens].view(batch, queries))
    if not can_wait:  # No kernel sees the offsets, so bad ones become lengths that it reports.
        assert isinstance(split.layout, Batched) and split.layout.kv_lens is not None
        lengths = split.layout.kv_lens
        split.layout = split.layout._replace(
            kv_lens=lengths.masked_fill(is_bad.to(lengths.device), LARGEST_INT)
        )
    return split
