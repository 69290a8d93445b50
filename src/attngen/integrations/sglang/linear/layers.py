"""A linear layer's calls, from views of its packed projection."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.attention.mamba.mamba import MambaMixer2
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from torch import Tensor

from attngen import linear
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang.linear.steps import LinearStep, States

require_parameters(
    RadixLinearAttention.__init__,
    "layer_id num_q_heads num_k_heads num_v_heads head_q_dim head_k_dim head_v_dim conv_weights bias "
    "activation A_log dt_bias lower_bound",
)
require_parameters(
    MambaMixer2.__init__,
    "cache_params hidden_size use_conv_bias use_bias n_groups rms_norm_eps activation use_rms_norm "
    "quant_config reduce_results prefix",
)

# Makes a call, or plans it: `run(operation, *args, **options)`.
Run = Callable[..., object]


def call(operation: Callable[..., object], /, *args: Any, **options: Any) -> object:
    return operation(*args, **options)


def activation_of(name: str) -> str:
    return "silu" if name == "swish" else name


class LinearLayer(ABC):
    """Weights are looked up at each call, since SGLang may replace them while it serves."""

    def __init__(self, module: Any, is_deterministic: bool) -> None:
        self._module = module
        self._is_deterministic = is_deterministic

    @abstractmethod
    def plan(self, step: LinearStep, conv: States, mixer: States, dtype: torch.dtype, plan: Run) -> None:
        """Hands `plan` each call of such a step."""

    def _convolve(
        self, step: LinearStep, states: States, x: Tensor, weight: Tensor, bias: Tensor | None, run: Run
    ) -> Tensor:
        if states.pool.shape[-1] != x.shape[-1]:  # only KDA's pool has its channels last
            states = States(states.pool.mT, None if states.drafts is None else states.drafts.mT)
        x = step.shaped(x)
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        activation = activation_of(self._module.activation)
        run(linear.causal_conv, x, weight, bias, activation=activation, out=out, **step.options(states))
        return out


def _with_zeros_after(step: LinearStep, out: Tensor) -> Tensor:
    """Rows that pad the batch go on to the experts' router, so they must be finite."""
    if len(out) > step.tokens:
        out[step.tokens :].zero_()
    return out


class DeltaRuleLayer(LinearLayer):
    def __init__(self, module: RadixLinearAttention, is_deterministic: bool, is_kda: bool) -> None:
        super().__init__(module, is_deterministic)
        self._gate_shape = (module.num_v_heads, module.head_k_dim) if is_kda else (module.num_v_heads,)

    def plan(self, step: LinearStep, conv: States, mixer: States, dtype: torch.dtype, plan: Run) -> None:
        layer = self._module
        shapes = (layer.q_dim + layer.k_dim + layer.v_dim,), self._gate_shape, (layer.num_v_heads,)
        packed, gate, beta = (blank(step.tokens, *shape, dtype=dtype) for shape in shapes)
        self.mix(step, conv, mixer, packed, gate, beta, None, plan, plan)

    def mix(
        self,
        step: LinearStep,
        conv: States,
        mixer: States,
        packed: Tensor,
        gate: Tensor,
        beta: Tensor,
        out: Tensor | None,
        run_mixer: Run,
        run: Run = call,
    ) -> Tensor:
        """`packed` is `[rows, q | k | v]`, and the result is `[rows, heads, value_dim]`."""
        layer, rows = self._module, len(packed)
        out = packed.new_empty(rows, layer.num_v_heads, layer.head_v_dim) if out is None else out
        if step.tokens:
            mixed = self._convolve(step, conv, packed, layer.conv_weights, layer.bias, run)
            q, k, v = mixed.split_with_sizes([layer.q_dim, layer.k_dim, layer.v_dim], -1)
            run_mixer(
                linear.delta_rule,
                torch.unflatten(q, -1, (-1, layer.head_q_dim)),
                torch.unflatten(k, -1, (-1, layer.head_k_dim)),
                torch.unflatten(v, -1, (-1, layer.head_v_dim)),
                step.shaped(gate.reshape(rows, *self._gate_shape)),
                step.shaped(beta.reshape(rows, layer.num_v_heads)),
                layer.A_log.detach().flatten(),
                layer.dt_bias.detach().view(self._gate_shape),
                lower_bound=layer.lower_bound,
                batch_invariant=self._is_deterministic,
                out=step.shaped(out),
                **step.options(mixer),
            )
        return _with_zeros_after(step, out)


class Mamba2Layer(LinearLayer):
    def __init__(self, module: MambaMixer2, is_deterministic: bool) -> None:
        super().__init__(module, is_deterministic)
        sizes = module.intermediate_size, module.groups_ssm_state_size, module.num_heads
        values, keys, heads = (size // module.tp_size for size in sizes)
        self._projected_sizes = [values, values + 2 * keys, heads]
        self._convolved_sizes = [values, keys, keys]
        # A group that is split among ranks needs their sums, which SGLang's own norm gathers.
        self._has_own_groups = module.norm.use_rms_norm and module.norm.n_groups % module.norm.tp_size == 0

    def plan(self, step: LinearStep, conv: States, mixer: States, dtype: torch.dtype, plan: Run) -> None:
        self.mix(step, conv, mixer, blank(step.tokens, sum(self._projected_sizes), dtype=dtype), plan, plan)

    def mix(
        self,
        step: LinearStep,
        conv: States,
        mixer: States,
        projected: Tensor,
        run_mixer: Run,
        run: Run = call,
    ) -> Tensor:
        """`projected` is `[rows, z | x | b | c | dt]`. The result has been through the gated norm."""
        layer = self._module
        gate, packed, dt = projected.split_with_sizes(self._projected_sizes, -1)
        out = torch.empty_like(gate, memory_format=torch.contiguous_format)
        if step.tokens:
            mixed = self._convolve(step, conv, packed, layer.conv1d.weight[:, 0], layer.conv1d.bias, run)
            x, b, c = mixed.split_with_sizes(self._convolved_sizes, -1)
            run_mixer(
                linear.mamba2,
                torch.unflatten(x, -1, (-1, layer.head_dim)),
                step.shaped(dt),
                layer.A.detach(),
                torch.unflatten(b, -1, (-1, layer.ssm_state_size)),
                torch.unflatten(c, -1, (-1, layer.ssm_state_size)),
                layer.D.detach(),
                layer.dt_bias.detach(),
                batch_invariant=self._is_deterministic,
                out=torch.unflatten(step.shaped(out), -1, (-1, layer.head_dim)),
                **step.options(mixer),
            )
        out, norm = _with_zeros_after(step, out), layer.norm
        if not self._has_own_groups:
            return out if out.is_meta else norm(out, gate)
        options = {"eps": norm.variance_epsilon, "group_size": norm.group_size, "gates_first": True}
        run(linear.gated_norm, out, gate, norm.weight.detach(), out=out, **options)
        return out
