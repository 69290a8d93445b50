"""Lets the write to the cache also normalise and rotate a layer's heads, which saves it launches.

No engine offers that to a back end, so the back ends stand in for the `forward` of attention modules that
they know. Another release may have changed those, and is left alone.
"""

from collections.abc import Collection
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attngen.integrations._serving.planning import blank


def has_known_forward(module: nn.Module, known: Collection[str], engine: str, release: str) -> bool:
    forward = type(module).forward
    is_known = f"{forward.__module__}.{forward.__qualname__}" in known and "forward" not in vars(module)
    return is_known and is_release(engine, release)


def is_release(engine: str, release: str) -> bool:
    return version(engine).startswith(f"{release}.")


def split_projection(module: Any, hidden_states: Tensor) -> list[Tensor]:
    """Q, K and V as `[tokens, heads, dim]`."""
    qkv, _ = module.qkv_proj(hidden_states)
    parts = qkv.split_with_sizes([module.q_size, module.kv_size, module.kv_size], -1)
    return [part.unflatten(-1, (-1, module.head_dim)) for part in parts]


class Preparation(NamedTuple):
    """The engine's modules that the write stands in for. Their weights and tables are read at each call."""

    rotary: Any
    q_norm: Any
    k_norm: Any
    norms_v: bool

    @classmethod
    def of(cls, module: Any, plain_rotary: type, plain_norm: Any) -> "Preparation | None":
        """None unless they are an RMS norm of whole heads, and a rotation by a table."""
        norms: list[Any] = [getattr(module, name, None) for name in ("q_norm", "k_norm", "v_norm")]
        q_norm, k_norm, v_norm = norms
        if not getattr(module, "qk_norm", True) or q_norm is None or k_norm is None:
            return None
        are_plain = all(
            type(norm) is plain_norm
            and norm.variance_size_override is None
            and norm.variance_epsilon == q_norm.variance_epsilon
            and norm.has_weight == (norm is not v_norm)
            for norm in norms
            if norm is not None
        )
        if not are_plain or not _only_changes_the_table(type(module.rotary_emb), plain_rotary):
            return None
        return cls(module.rotary_emb, q_norm, k_norm, v_norm is not None)

    def options(self, q: Tensor, positions: Tensor) -> dict[str, Any]:
        """For `append_kv`."""
        return {
            "q": q,
            "positions": positions,
            "rope": self.rotary.cos_sin_cache.chunk(2, -1),
            "rope_interleaved": not self.rotary.is_neox_style,
            "norm_eps": self.q_norm.variance_epsilon,
            "q_norm_weight": self.q_norm.weight.data,
            "k_norm_weight": self.k_norm.weight.data,
            "norm_v": self.norms_v,
        }

    def blank_angles(self, q: Tensor) -> list[Tensor]:
        """What `options` takes after q, for a plan."""
        return [blank(len(q), dtype=torch.int64)]


def _only_changes_the_table(kind: type, plain: type) -> bool:
    if not issubclass(kind, plain):
        return False
    heirs = kind.__mro__[: kind.__mro__.index(plain)]
    return not any(name.startswith("forward") for heir in heirs for name in vars(heir))
