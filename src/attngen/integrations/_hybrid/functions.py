"""What takes the place of the functions that Transformers' linear layers call, under their parameters' names.

A model hands all of its keywords on to them. Those that state packed sequences were read from the model's
call, for not every layer passes them on. `None` leaves a call to Transformers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attngen import linear
from attngen.compat import causal_conv1d, mamba_ssm
from attngen.compat._linear.arguments import aligned, conv_activation
from attngen.compat._linear.delta import Result, delta_rule, rule_options
from attngen.compat._linear.scan import NO_LIMIT, scan, scan_options
from attngen.compat._linear.sequences import Packing, new_states, run
from attngen.integrations._hybrid.scope import current
from attngen_families.linear.causal_conv import WIDTHS

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def _chunk_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Result:
    _require_sixteen_bits(query)
    options = rule_options(None, use_qk_l2norm_in_kernel, False, False) | {"activated_gate": True}
    packing = _packing_on(query)
    return delta_rule(query, key, value, g, beta, options, packing, initial_state, output_final_state, False)


def _recurrent_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> Result:
    return _chunk_delta_rule(
        query, key, value, g, beta, 64, initial_state, output_final_state, use_qk_l2norm_in_kernel
    )


def _chunk_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = NO_LIMIT,
    return_final_states: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    _require_sixteen_bits(hidden_states)
    packing, shape = _packing_on(hidden_states), (*hidden_states.shape[2:], B.shape[3])
    initial = None if initial_states is None else aligned(initial_states)
    final = new_states(hidden_states, packing, *shape) if return_final_states else None
    options = scan_options(A, D, dt_bias, dt_softplus, dt_limit)
    out = scan(hidden_states, dt, B, C, z, options, packing, initial, final)
    return out if final is None else (out, final)


def _state_update(
    state: Tensor,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    z: Tensor | None = None,
    **_: Any,
) -> Tensor:
    _require_sixteen_bits(hidden_states)
    return mamba_ssm.selective_state_update(state, hidden_states, dt, A, B, C, D, z, dt_bias, dt_softplus)


def _conv(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor | None:
    """The result has contiguous channels, as the mixers need, however the input lies."""
    if dilation != 1 or not _has_kernel(weight, activation):
        return None
    x = _in_working_dtype(hidden_states, weight).mT
    if (packing := _packing_on(x)) is not None:
        packing = packing.after(x.shape[1] - packing.tokens)  # a cache puts its inputs in front
    options = {"weight": weight, "bias": bias, "activation": conv_activation(activation)}
    return run(linear.causal_conv, {"x": x}, options, packing, None, None).mT


def _conv_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | None:
    """The cache has a column more than any result depends on, which is not kept up."""
    if not _has_kernel(weight, activation):
        return None
    x, state = _in_working_dtype(hidden_states, weight), conv_state[..., 1 - weight.shape[1] :]
    return causal_conv1d.causal_conv1d_update(x, state, weight, bias, activation)


MIXERS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _chunk_delta_rule,
    "torch_recurrent_gated_delta_rule": _recurrent_delta_rule,
    "chunk_kimi_delta_attention": _chunk_delta_rule,
    "recurrent_kimi_delta_attention": _recurrent_delta_rule,
    "mamba2_chunk_scan": _chunk_scan,
    "mamba2_selective_state_update": _state_update,
}
CONVOLUTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _conv,
    "causal_conv1d_update": _conv_update,
}


def _has_kernel(weight: Tensor, activation: str | None) -> bool:
    """Layers without a mixer call these functions too, with other convolutions."""
    return weight.shape[1] in WIDTHS and activation in (None, "silu", "swish")


def _packing_on(x: Tensor) -> Packing | None:
    """A model's layers may lie on several devices."""
    packing = current.packing
    return None if packing is None else Packing(packing.offsets.to(x.device), packing.tokens)


def _in_working_dtype(x: Tensor, weight: Tensor) -> Tensor:
    """Falcon-H1 scales its projection by a float32 vector, whatever the model's dtype."""
    if x.dtype not in _SIXTEEN_BITS:
        device = x.device.type
        x = x.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype)
    _require_sixteen_bits(x)
    return x


def _require_sixteen_bits(x: Tensor) -> None:
    if x.is_cuda and x.dtype not in _SIXTEEN_BITS:
        raise ValueError(
            f"attngen's kernels take float16 or bfloat16, and the model's linear layers are in {x.dtype}. "
            "Load the model with dtype=torch.bfloat16, or run it under torch.autocast."
        )
