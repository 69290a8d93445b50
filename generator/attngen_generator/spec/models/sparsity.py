"""Layers that attend pooled rows, as DeepSeek-V4's do, or chosen blocks of keys, as MiniMax-M3's do."""

from typing import NamedTuple

from attngen_generator.spec.models.config import Config
from attngen_generator.spec.models.latent import INDEX_DIMS, Latent, indexer_obstacle
from attngen_generator.spec.models.layer_kinds import COMPRESSED

_COMPRESSED_ROW, _KEY_BLOCK_UNIT = 512, 16


class Compression(NamedTuple):
    kv_dtypes: tuple[str, ...]  # the packed ones
    has_indexer: bool


def compression_of(config: Config) -> Compression | None:
    """None unless one row of 512 channels is key and value for all heads."""
    has_indexer = config.number("index_topk") > 0
    if (config.size("head_dim"), config.size("num_key_value_heads")) != (_COMPRESSED_ROW, 1):
        return None
    if has_indexer and indexer_obstacle(config, Latent(_COMPRESSED_ROW, 0)):
        return None
    is_v41 = config.has("kv_source_layer_ids")  # whose cache the engines store in either format
    return Compression(("packed_v4", "packed_v41")[: 1 + is_v41], has_indexer)


def with_candidates(config: Config, kinds: list[str]) -> list[int]:
    """The layers whose indexer chooses only within the blocks that one of them nominates."""
    first = (
        config.number("candidate_source_layer_id") if config.number("candidate_topk_blocks") else len(kinds)
    )
    return [index for index, kind in enumerate(kinds) if kind == COMPRESSED and index >= first]


def has_block_maxima(config: Config) -> bool:
    """Whether `indexer.block_maxima` scores the blocks, and lists of key blocks can name them."""
    fields = config.overridden(config.section("sparse_attention_config"))
    size, dim = (
        fields.size("sparse_block_size", "index_block_size"),
        fields.size("sparse_index_dim", "index_head_dim"),
    )
    is_maximum = fields.text("sparse_score_type") in (None, "max")
    return size is not None and size % _KEY_BLOCK_UNIT == 0 and dim in INDEX_DIMS and is_maximum
