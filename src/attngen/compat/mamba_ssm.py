"""The forward calls of mamba_ssm 2.3 for Mamba-2, with their signatures. See docs/linear-drop-ins.md."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attngen._core.checks import refuse_given, require_tensor
from attngen.compat._linear.arguments import aligned, real_tokens, with_axes, with_shape
from attngen.compat._linear.norms import RMSNorm, rmsnorm_fn
from attngen.compat._linear.scan import NO_LIMIT, scan, scan_options, step_arguments
from attngen.compat._linear.sequences import Packing, new_states, packing_of
from attngen.compat._linear.vllm import vllm_selective_state_update

__all__ = [
    "RMSNorm",
    "mamba_chunk_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
    "vllm_selective_state_update",
]

_GROUPS = "batch, tokens, groups, dstate"


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """Mamba-2 over `x` of `[batch, tokens, heads, dim]`. `chunk_size` is a hint, and is ignored.

    Returns the output, then each row's float32 state if `return_final_states` is set, and then each
    sequence's state in the dtype of `C` if `return_varlen_states` is.
    """
    batch, tokens, heads, dim = with_axes("x", x, "batch, tokens, heads, dim").shape
    shape = heads, dim, with_axes("B", B, _GROUPS).shape[3]
    if cu_seqlens is None:
        refuse_given("needs cu_seqlens", return_varlen_states=bool(return_varlen_states))
        packing = packing_of(seq_idx, batch, tokens)
    elif seq_idx is None or batch != 1:
        raise ValueError("cu_seqlens needs a batch of 1, and a seq_idx with the same sequences")
    else:
        packing = Packing(require_tensor("cu_seqlens", cu_seqlens), tokens)
    initial = None
    if initial_states is not None:
        initial = aligned(with_shape("initial_states", initial_states, batch, *shape))
        if seq_idx is not None:  # they belong to sequence 0
            initial = torch.where(seq_idx[:, :1, None, None] == 0, initial, 0)
    inputs = x, require_tensor("dt", dt), B, with_axes("C", C, _GROUPS), z
    options = scan_options(A, D, dt_bias, dt_softplus, dt_limit)

    if packing is None or not return_varlen_states:
        final = new_states(x, packing, *shape) if return_final_states else None
        out = scan(*inputs, options, packing, initial, final)
        return out if final is None else (out, final)
    if initial is not None:
        options["read_slots"] = packing.read_slots()
    each = x.new_zeros(packing.offsets.numel() - 1, *shape, dtype=torch.float32)
    out = scan(*inputs, options, packing.offsets, initial, each)
    if not return_final_states:
        return out, each.to(C.dtype)
    return out, each.index_select(0, packing.slots().argmax()[None]), each.to(C.dtype)


def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """One token of `[batch, heads, dim]`. `state`, `[slots, heads, dim, dstate]`, is updated in place.

    `dt`, `A` and `dt_bias` must be one value for each head, broadcast by `expand`. A request whose index is
    negative gets zeros.
    """
    dt, options = step_arguments(require_tensor("state", state), x, dt, A, D, dt_bias, dt_softplus)
    if state_batch_indices is None:
        options["state"] = state if state.shape[0] <= x.shape[0] else state[: x.shape[0]]
    else:
        slots = with_shape("state_batch_indices", state_batch_indices, x.shape[0])
        options |= {"state": state, "slots": slots, "seq_lens": real_tokens(slots, 0)}
    b, c = with_axes("B", B, "batch, groups, dstate"), with_axes("C", C, "batch, groups, dstate")
    gate = None if z is None else with_shape("z", z, *x.shape).unsqueeze(1)
    return scan(x.unsqueeze(1), dt.unsqueeze(1), b.unsqueeze(1), c.unsqueeze(1), gate, options).squeeze(1)
