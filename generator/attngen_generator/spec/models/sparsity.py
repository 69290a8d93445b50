"""Layers that attend pooled rows, as in DeepSeek-V4, or chosen blocks of keys, as in MiniMax-M3."""

from typing import NamedTuple

from attngen_generator.spec.models.config import Config
from attngen_generator.spec.models.latent import INDEX_DIMS, Latent, has_logits, indexer_obstacle
from attngen_generator.spec.models.layer_kinds import COMPRESSED, SLIDING

_COMPRESSED_ROW, _KEY_BLOCK_UNIT, _CANDIDATE_UNIT = 512, 4, 8
_HEAVY_RATIO = 128  # from which a layer attends all its compressed rows


class Compression(NamedTuple):
    """A layer whose one row is key and value for all heads."""

    kv_dtypes: tuple[str, ...]  # the packed ones
    pools: bool  # it compresses tokens into further rows
    has_indexer: bool


def compressions_of(config: Config, kinds: list[str]) -> dict[int, Compression]:
    """By layer, for a model with compressed layers. Its sliding layers have the same rows."""
    if COMPRESSED not in kinds or (config.size("head_dim"), config.size("num_key_value_heads")) != (
        _COMPRESSED_ROW,
        1,
    ):
        return {}
    # In DeepSeek-V4.1 only listed layers compress or index. The engines store its cache in either format.
    sources = config.numbers("kv_source_layer_ids") if config.has("kv_source_layer_ids") else None
    formats, indexing = ("packed_v4", "packed_v41")[: 1 + (sources is not None)], _indexing_layers(config)
    found = {
        index: Compression(
            formats, kind == COMPRESSED and (sources is None or index in sources), index in indexing
        )
        for index, kind in enumerate(kinds)
        if kind in (COMPRESSED, SLIDING)
    }
    is_blocked = indexing and (
        indexer_obstacle(config, Latent(_COMPRESSED_ROW, 0)) or _has_odd_candidates(config)
    )
    return {index: layer for index, layer in found.items() if not (is_blocked and layer.has_indexer)}


def _indexing_layers(config: Config) -> list[float]:
    if not config.number("index_topk"):
        return []
    if config.has("index_source_layer_ids"):
        return config.numbers("index_source_layer_ids")
    if types := config.words("layer_types"):
        return [index for index, word in enumerate(types) if word == "compressed_sparse_attention"]
    return [
        index for index, ratio in enumerate(config.numbers("compress_ratios")) if 0 < ratio < _HEAVY_RATIO
    ]


def _has_odd_candidates(config: Config) -> bool:
    """Whether one indexer nominates blocks for the later ones, of sizes that the logits cannot list."""
    size, dim = config.number("candidate_block_size"), config.number("index_head_dim")
    return config.number("candidate_topk_blocks") > 0 and (size % _CANDIDATE_UNIT > 0 or dim > INDEX_DIMS[-1])


def scores_pooled_keys(config: Config) -> bool:
    """Whether a block scores by its mean key, as in Qwen 4, rather than by its best one."""
    return config.number("indexer_compress_ratio") > 0


def can_choose_blocks(config: Config) -> bool:
    """Whether a kernel scores the blocks, and lists of key blocks can name them."""
    if scores_pooled_keys(config):
        heads, width = config.size("indexer_n_heads") or 1, config.size("indexer_head_dim") or 0
        has_one_key = config.size("indexer_kv_heads") in (None, 1)
        is_listable = config.number("indexer_compress_ratio") % _KEY_BLOCK_UNIT == 0
        return has_one_key and is_listable and has_logits(heads, width)
    fields = config.overridden(config.section("sparse_attention_config"))
    size, dim = (
        fields.size("sparse_block_size", "index_block_size"),
        fields.size("sparse_index_dim", "index_head_dim"),
    )
    is_maximum = fields.text("sparse_score_type") in (None, "max")
    return size is not None and size % _KEY_BLOCK_UNIT == 0 and dim in INDEX_DIMS and is_maximum
