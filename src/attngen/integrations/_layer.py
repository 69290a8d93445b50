"""The attention function that a Transformers layer calls."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attngen.integrations import _masks
from attngen.integrations._layouts import Band, Layout, Ragged, Reach
from attngen.integrations._masks import Mask

_CHANNEL_MULTIPLE = 8  # 16 bytes

# Models hand their own arguments on to every layer. These have no bearing on attention's result.
_IRRELEVANT = frozenset(
    (
        *("use_cache", "cache_position", "position_embeddings", "token_type_ids", "mm_token_type_ids"),
        *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
        *("labels", "shift_labels", "num_items_in_batch"),
        *("max_length_q", "max_length_k", "seq_idx", "deterministic"),
        *("interpolate_pos_encoding", "image_sizes", "encoder_hidden_states", "encoder_attention_mask"),
    )
)
_REASONS = {
    "output_attentions": "never forms the attention weights",
    "head_mask": "cannot scale the attention weights",
    "position_bias": "adds no bias tensor to the scores",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float | None = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim] and no weights."""
    if dropout and module.training:
        raise ValueError(f"attngen has no dropout, got dropout={dropout}. Call model.eval(), or set it to 0.")
    _refuse_others(others)
    batch, dtype = max(query.shape[0], key.shape[0]), _working_dtype(query)
    q, k, v = (_token_major(x, batch, dtype) for x in (query, key, value))
    shape = batch, 1, q.shape[1], k.shape[1]

    # As in eager attention, a mask has the last word on causality and windows.
    if attention_mask is None:
        is_causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        layout = _unmasked_layout(shape, bool(is_causal), sliding_window, cu_seq_lens_q, cu_seq_lens_k)
    else:
        mask = (
            attention_mask
            if isinstance(attention_mask, Mask)
            else _masks.convert(attention_mask, shape, module)
        )
        layout = _masked_layout(shape, mask, position_ids, cu_seq_lens_q, cu_seq_lens_k)

    sinks = sinks if s_aux is None else s_aux
    options = {
        "scale": query.shape[3] ** -0.5 if scaling is None else scaling,
        "softcap": softcap,
        "sinks": None if sinks is None else sinks.float(),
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
    return Band(reach)


def _masked_layout(
    shape: tuple[int, ...],
    mask: Mask,
    positions: Tensor | None,
    q_offsets: Tensor | None,
    k_offsets: Tensor | None,
) -> Layout:
    batch, _, queries, _ = shape
    if mask.shape != shape:
        raise ValueError(f"attention_mask was made for {list(mask.shape)}, and the layer has {list(shape)}")
    if q_offsets is not None:
        return mask.split(q_offsets, lambda: _starts_at_offsets(q_offsets, k_offsets, shape))
    # Transformers puts packed sequences into the mask only if there is no cache, and by default there is one.
    may_be_packed = queries > 1 and not mask.padded and mask.reach.right == 0
    if may_be_packed and positions is not None and positions.ndim == 2 and positions.shape[1] == queries:
        return mask.split(positions, lambda: pad(positions[:, 1:] == 0, (1, 0)).expand(batch, -1))
    return mask.layout


def _starts_at_offsets(q_offsets: Tensor, k_offsets: Tensor | None, shape: tuple[int, ...]) -> Tensor:
    batch, _, queries, keys = shape
    if queries != keys or not (k_offsets is None or k_offsets is q_offsets or k_offsets.equal(q_offsets)):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be equal, with no tokens in the cache")
    tokens = torch.arange(batch * queries, device=q_offsets.device)
    return torch.isin(tokens, q_offsets).view(batch, queries)
