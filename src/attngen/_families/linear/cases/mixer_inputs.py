"""The tokens and parameters of a mixer's call. NaN lies around them, and in the rows that are not real."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from attngen._core.verifying.memory import filled

_LEVELS = (-6.0, 3.0, -3.0, 0.0)  # of the heads' gates, from a memory of hundreds of tokens to none
_LOWER_BOUND = -5.0
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MixerInputs:
    mixer: str = "gdn"  # or kda, mamba2
    dtype: torch.dtype = torch.bfloat16
    heads: tuple[int, int] = (1, 2)  # of keys, of values
    dims: tuple[int, int] = (128, 128)  # of keys, of values
    packed: bool = False  # views of one projection
    wide_gates: bool = False  # float32
    parameter_dtype: torch.dtype = torch.float32
    has_bias: bool = True
    # Of the delta rule
    gate: str = "softplus"  # or bounded, activated
    beta: str = "sigmoid"  # or doubled, activated
    skips_norm: bool = False
    scale: float | None = None
    # Of Mamba-2
    skip: str | None = "head"  # or channel
    skips_softplus: bool = False
    dt_limit: tuple[float, float] | None = None

    def tokens(self, is_real: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
        """For rows shaped like `is_real`."""

        def normal(*shape: int) -> Tensor:
            return torch.randn((*is_real.shape, *shape), generator=generator)

        (key_heads, heads), (key_dim, value_dim) = self.heads, self.dims
        q, k, v = normal(key_heads, key_dim), normal(key_heads, key_dim), normal(heads, value_dim)
        k += 0.5 * torch.randn(key_dim, generator=generator)  # keys that overlap make the inverse matter
        if self.mixer == "mamba2":
            dt = softplus(normal(heads) - 1) if self.skips_softplus else normal(heads) - 1
            return self._laid_out({"c": q / 4, "b": k / 4, "x": v}, {"dt": dt}, is_real)
        if self.skips_norm:
            k = normalize(k, dim=-1) * (0.5 + 0.5 * normal(key_heads, 1).sigmoid())
        gate, beta = normal(heads) + self._levels, normal(heads)
        if self.mixer == "kda":
            gate = gate[..., None] + normal(heads, key_dim) + torch.linspace(-2, 2, key_dim)
        gates = {
            "gate": -softplus(gate) if self.gate == "activated" else gate,
            "beta": beta.sigmoid() if self.beta == "activated" else beta,
        }
        return self._laid_out({"q": q, "k": k, "v": v}, gates, is_real)

    def parameters(self, generator: torch.Generator) -> dict[str, Any]:
        def uniform(*shape: int) -> Tensor:
            return torch.rand((self.heads[1], *shape), generator=generator) - 0.5

        tensors: dict[str, Tensor | None]
        options: dict[str, Any]
        if self.mixer == "mamba2":
            tensors = {
                "a": -(self._levels + uniform()).exp(),
                "d": None if self.skip is None else 2 * uniform(*self.dims[1:] * (self.skip == "channel")),
                "dt_bias": uniform().abs() if self.has_bias else None,
            }
            options = {"skips_softplus": self.skips_softplus, "dt_limit": self.dt_limit}
        else:
            is_raw = self.gate != "activated"
            tensors = {
                "a_log": uniform() if is_raw else None,
                "dt_bias": uniform(*self.dims[:1] * (self.mixer == "kda"))
                if is_raw and self.has_bias
                else None,
            }
            options = {
                "activated_gate": not is_raw,
                "lower_bound": _LOWER_BOUND if self.gate == "bounded" else None,
                "doubles_beta": self.beta == "doubled",
                "activated_beta": self.beta == "activated",
                "skips_norm": self.skips_norm,
                "scale": self.scale,
            }
        placed = {name: among_nan(x, self.parameter_dtype) for name, x in tensors.items() if x is not None}
        return placed | {name: value for name, value in options.items() if value}

    @property
    def _levels(self) -> Tensor:
        return torch.tensor([_LEVELS[head % len(_LEVELS)] for head in range(self.heads[1])])

    def _laid_out(
        self, vectors: dict[str, Tensor], gates: dict[str, Tensor], is_real: Tensor
    ) -> dict[str, Tensor]:
        for tensor in (vectors | gates).values():
            tensor[~is_real] = math.nan
        narrow, wide = (vectors, gates) if self.wide_gates else (vectors | gates, {})
        apart = {name: among_nan(x, torch.float32) for name, x in wide.items()}
        if not self.packed:
            return apart | {name: among_nan(x, self.dtype) for name, x in narrow.items()}
        columns = [x.flatten(is_real.ndim) for x in narrow.values()]
        widths = [x.shape[-1] for x in columns]
        projection = among_nan(torch.cat(columns, -1), self.dtype, spare=8 + -sum(widths) % 8)
        views = zip(narrow.items(), projection.split(widths, -1), strict=True)
        return apart | {name: view.view(x.shape) for (name, x), view in views}


def among_nan(values: Tensor, dtype: torch.dtype, spare: int = 0) -> Tensor:
    rows = values[None] if values.ndim == 1 else values
    memory = filled(rows.shape, dtype, _CPU, math.nan, spare).copy_(rows)
    return memory[0] if values.ndim == 1 else memory
