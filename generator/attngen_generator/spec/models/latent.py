"""The latent cache and the sparse indexer of a DeepSeek-style layer."""

from typing import NamedTuple

from attngen_generator.spec.models.config import Config

WIDTHS = ((512, 64), (448, 64), (256, 64), (512, 0))
_MOST_INDEX_HEADS, INDEX_DIMS = 64, (32, 64, 96, 128)
_WIDE_INDEX_DIM = 256  # not for block maxima or listed blocks


class Latent(NamedTuple):
    latent_dim: int
    rope_dim: int

    @property
    def has_kernels(self) -> bool:
        return self in WIDTHS

    def __str__(self) -> str:
        return f"{self.latent_dim} + {self.rope_dim}"


def latent_of(config: Config) -> Latent | None:
    if not config.number("kv_lora_rank"):
        return None
    rope_dim = config.size("qk_rope_head_dim") if config.number("qk_rope_head_dim") else 0
    return Latent(config.size("kv_lora_rank") or 0, rope_dim or 0)


def has_logits(heads: int, dim: int) -> bool:
    return heads <= _MOST_INDEX_HEADS and dim in (*INDEX_DIMS, _WIDE_INDEX_DIM)


def indexer_obstacle(config: Config, latent: Latent | None) -> str | None:
    if latent is None or not latent.has_kernels:
        return "sparse attention over " + (
            f"a latent cache of {latent} channels" if latent else "ordinary heads"
        )
    heads, dim = config.size("index_n_heads") or 1, config.size("index_head_dim") or INDEX_DIMS[-1]
    if not has_logits(heads, dim):
        return f"an indexer with {heads} heads of size {dim}"
    return None
