"""FLA's conventions for the delta rule, as calls of `attngen.linear.delta_rule`."""

from typing import Any

from torch import Tensor

from attngen import linear
from attngen._core.checks import refuse_given, require_tensor
from attngen.compat._linear.arguments import aligned, gates_beside, with_axes
from attngen.compat._linear.sequences import Sequences, new_states, run

Result = tuple[Tensor, Tensor | None]  # the output, and the final states if they were asked for

_HEADS = "batch, tokens, heads, dim"


def gate_options(
    g: Tensor, is_raw: bool, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None = None
) -> dict[str, Any]:
    """FLA goes by the memory of `A_log` and `dt_bias`, whatever their shapes."""
    if not is_raw:
        refuse_given("needs use_gate_in_kernel=True", A_log=a_log, dt_bias=dt_bias, lower_bound=lower_bound)
        return {"activated_gate": True}
    if a_log is None:
        if lower_bound is None:
            raise ValueError("use_gate_in_kernel=True needs A_log")
        a_log = g.new_zeros(g.shape[2])
    options: dict[str, Any] = {"a_log": _reshaped("A_log", a_log, g.shape[2:3])}
    if dt_bias is not None:
        options["dt_bias"] = _reshaped("dt_bias", dt_bias, g.shape[2:])
    if lower_bound is not None:
        options["lower_bound"] = lower_bound
    return options


def rule_options(scale: float | None, normalizes: bool, is_raw_beta: bool, doubles: bool) -> dict[str, Any]:
    """Passing on even an option that is off costs time."""
    options: dict[str, Any] = {} if scale is None else {"scale": scale}
    if not normalizes:
        options["skips_norm"] = True
    if not is_raw_beta:
        refuse_given("needs use_beta_sigmoid_in_kernel=True", allow_neg_eigval=bool(doubles))
        options["activated_beta"] = True
    elif doubles:
        options["doubles_beta"] = True
    return options


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    options: dict[str, Any],
    sequences: Sequences,
    initial: Tensor | None,
    returns_states: bool,
    is_v_first: bool,
) -> Result:
    """States of `[K, V]` are views of the kernels' `[V, K]`, so one that comes back needs no copy."""
    batch, _, _, key_dim = with_axes("q", q, _HEADS).shape
    _, _, heads, value_dim = with_axes("v", v, _HEADS).shape
    if require_tensor("beta", beta).ndim == v.ndim:
        raise NotImplementedError("attngen has no kernel for a beta with a value for each channel")
    if isinstance(sequences, Tensor) and batch != 1:
        raise ValueError(f"with cu_seqlens, q must have a batch of 1, got {batch}")
    if initial is not None:
        sizes = (value_dim, key_dim) if is_v_first else (key_dim, value_dim)
        if require_tensor("initial_state", initial).shape[1:] != (heads, *sizes):
            raise ValueError(
                f"with state_v_first={is_v_first}, initial_state must have shape [sequences, {heads}, "
                f"{sizes[0]}, {sizes[1]}], got {list(initial.shape)}"
            )
        initial = aligned(initial if is_v_first else initial.mT)
    final = new_states(v, sequences, heads, value_dim, key_dim) if returns_states else None
    by_token = {
        "q": aligned(q),
        "k": aligned(with_axes("k", k, _HEADS)),
        "v": aligned(v),
        "gate": gates_beside(q, g if g.ndim < q.ndim else aligned(g)),
        "beta": gates_beside(q, beta),
    }
    out = run(linear.delta_rule, by_token, options, sequences, initial, final)
    return out, final if final is None or is_v_first else final.mT


def _reshaped(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if require_tensor(name, tensor).shape == shape:
        return tensor
    if tensor.numel() != shape[0] * (shape[1] if len(shape) > 1 else 1):
        raise ValueError(f"{name} must have as many values as {list(shape)}, got {list(tensor.shape)}")
    return tensor.reshape(shape)
