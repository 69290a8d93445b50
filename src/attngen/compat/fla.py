"""The forward calls of flash-linear-attention 0.6, with their signatures. See docs/linear-drop-ins.md.

Tensors are `[batch, tokens, heads, dim]`, with a batch of 1 beside `cu_seqlens`. The mixers return the output
and, with `output_final_state`, new float32 states: `[sequences, heads, K, V]`, or with `state_v_first`
`[sequences, heads, V, K]`. Either way K is contiguous.
"""

import torch
from torch import Tensor
from torch.nn.functional import softplus

from attngen._core.checks import require_tensor
from attngen.compat._linear.arguments import refuse_features, with_axes
from attngen.compat._linear.delta import Result, delta_rule, gate_options, rule_options
from attngen.compat._linear.norms import FusedRMSNormGated, rms_norm_gated
from attngen.compat._linear.vllm import fused_recurrent_gated_delta_rule_packed_decode

__all__ = [
    "FusedRMSNormGated",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gated_delta_rule_packed_decode",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "rms_norm_gated",
]

_BY_HEAD, _BY_CHANNEL = "batch, tokens, heads", "batch, tokens, heads, K"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> Result:
    """Gated DeltaNet. `cu_seqlens_cpu`, `chunk_indices` and `chunk_size` are hints, and are ignored."""
    refuse_features(cp_context=cp_context)
    options = rule_options(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(with_axes("g", g, _BY_HEAD), use_gate_in_kernel, A_log, dt_bias)
    is_v_first = state_v_first or transpose_state_layout
    return delta_rule(q, k, v, g, beta, options, cu_seqlens, initial_state, output_final_state, is_v_first)


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """Gated DeltaNet. By default `g` is 0 and `beta` is 1. `gk` adds a decay for each key channel."""
    refuse_features(gv=gv)
    if g is None and use_gate_in_kernel:
        raise ValueError("use_gate_in_kernel=True needs g")
    if beta is None:
        beta = require_tensor("v", v).new_ones(v.shape[:3])
    if gk is not None:
        with_axes("gk", gk, _BY_CHANNEL)
    if g is not None:
        gate = with_axes("g", g, _BY_HEAD)
    else:
        gate = require_tensor("v", v).new_zeros(v.shape[:3]) if gk is None else gk
    options = gate_options(gate, use_gate_in_kernel, A_log, dt_bias)
    if g is not None and gk is not None:
        if use_gate_in_kernel:
            gate = -options["a_log"].float().exp() * softplus(g.float() + options.get("dt_bias", 0))
        gate, options = gate[..., None] + gk.to(torch.float32), {"activated_gate": True}
    options |= rule_options(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    is_v_first = state_v_first or transpose_state_layout
    return delta_rule(q, k, v, gate, beta, options, cu_seqlens, initial_state, output_final_state, is_v_first)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
) -> Result:
    """Kimi Delta Attention.

    `safe_gate`, `disable_recompute`, `cu_seqlens_cpu`, `use_graph`, `max_num_seqs` and `chunk_size` are
    hints, and are ignored.
    """
    refuse_features(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    if safe_gate and not use_gate_in_kernel:
        lower_bound = None  # then it only tells how low g goes
    options = rule_options(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(with_axes("g", g, _BY_CHANNEL), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    is_v_first = state_v_first or transpose_state_layout
    return delta_rule(q, k, v, g, beta, options, cu_seqlens, initial_state, output_final_state, is_v_first)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
) -> Result:
    """Kimi Delta Attention."""
    options = rule_options(scale, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= gate_options(with_axes("g", g, _BY_CHANNEL), use_gate_in_kernel, A_log, dt_bias, lower_bound)
    is_v_first = state_v_first or transpose_state_layout
    return delta_rule(q, k, v, g, beta, options, cu_seqlens, initial_state, output_final_state, is_v_first)


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
