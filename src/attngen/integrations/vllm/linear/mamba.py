"""Mamba-2, as in Nemotron-H and Granite 4."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba import mamba_mixer2

from attngen import linear
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.linear.layer import ServedLayer, split_heads

require_parameters(mamba_mixer2.MambaMixer2.conv_ssm_forward, "projected_states output")


class MambaMixer2(ServedLayer, mamba_mixer2.MambaMixer2):
    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        """The projection's columns are x, b, c and dt, after the norm's gate unless that has its own."""
        x, dt = projected_states[:, -self.tped_conv_size - self.tped_dt_size :].split_with_sizes(
            (self.tped_conv_size, self.tped_dt_size), -1
        )
        self._serve(x, dt, out=output.view(len(output), self.tped_dt_size, self.head_dim))

    def _blank_gates(self, tokens: int) -> tuple[Tensor, ...]:
        return (blank(tokens, self.tped_dt_size, dtype=self._dtype),)

    def _mix(self, convolved: Tensor, *gates: Tensor, **options: Any) -> None:
        groups = self.n_groups // self.tp_size, self.ssm_state_size
        x, b, c = split_heads(convolved, (self.tped_dt_size, self.head_dim), groups, groups)
        self._workspace.run(linear.mamba2, x, *gates, self.A, b, c, self.D, self.dt_bias, **options)

    def _norm(self, x: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
        norm = self.norm
        options = {"eps": norm.variance_epsilon, "group_size": norm.group_size}
        return linear.gated_norm(x, gate, norm.weight, gates_first=True, out=out, **options)

    def _rehearse_norm(self, result: Tensor) -> None:
        if self._has_own_groups():
            super()._rehearse_norm(result.flatten(1))

    def _take_over(self, is_compiled: bool) -> None:
        if not is_compiled and self._has_own_groups():
            self.norm._forward_method = self._norm

    def _has_own_groups(self) -> bool:
        """Otherwise there is no norm, or its mean goes across ranks."""
        return bool(self.use_rms_norm and self.model_n_groups % self.tp_size == 0)
