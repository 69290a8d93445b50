"""The attention and the linear mixers of a model, and the layers of it that attngen cannot serve."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from attngen_families.axes import HEAD_DIMS, HeadDim
from attngen_families.common import DTYPE
from attngen_families.errors import UserError, quote
from attngen_generator.spec.models.architectures import ARCHITECTURES, TEXT_TYPES, WITH_SINKS, Architecture
from attngen_generator.spec.models.config import Config
from attngen_generator.spec.models.latent import Latent, indexer_obstacle, latent_of
from attngen_generator.spec.models.layer_kinds import (
    BLOCK_SPARSE,
    CHUNKED,
    FULL,
    LINEAR,
    MAMBA,
    NO_MIXER,
    SLIDING,
    SPARSE,
    hybrid_layers,
    layer_kinds,
)
from attngen_generator.spec.models.mixers import Mixer, mixer_of
from attngen_generator.spec.models.sparsity import (
    Compression,
    can_choose_blocks,
    compressions_of,
    scores_pooled_keys,
)

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config", "thinker_config")
_TOWER_SECTIONS = ("vision_config", "audio_config")
_PARTS_OF_A_STACK = ("attn_config", "per_layer_config", "linear_attn_config", "sparse_attention_config")
_SINK_FIELDS = ("attention_sink", "attention_sinks", "attn_sink", "use_attention_sinks", "use_sinks")
_DEEPEST_SECTION = 16
_HEAD_STEP, _LARGEST_HEAD = HEAD_DIMS[0].qk, HEAD_DIMS[-1].qk

_PREFIXED_HEADS = ("decoder_attention_heads", "encoder_attention_heads", "vt_num_attention_heads")
_HEADS_OF_KIND = {SLIDING: ("swa_num_attention_heads", "num_sliding_attention_heads")}
_KV_HEADS_OF_KIND = {SLIDING: ("swa_num_key_value_heads",), FULL: ("num_global_key_value_heads",)}
_SYNONYMS = {
    "num_hidden_layers": (
        "n_layer",
        "n_layers",
        "num_layers",
        "decoder_layers",
        "depth",
        "vt_num_hidden_layers",
    ),
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim", "qkv_hidden_size", "vt_hidden_size"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "attention_heads", *_PREFIXED_HEADS),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "kv_n_heads", "n_head_kv", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "head_size", "d_kv", "kv_channels"),
}


@dataclass(frozen=True)
class Attention:
    head_dim: HeadDim
    group: int  # query heads for each KV head
    generates: bool  # it is causal, and has a cache
    window: bool
    alibi: bool
    softcapping: bool
    sinks: bool
    chunks: bool
    key_ranges: bool
    distance_bias: bool
    latent: Latent | None  # head_dim is then that of its expanded keys and values
    sparse: bool
    pools_index_keys: bool
    chooses_blocks: bool

    @property
    def patterns(self) -> list[str]:
        """The axes of the masks and biases that it uses."""
        return [axis for axis in ("chunks", "key_ranges", "distance_bias") if getattr(self, axis)]


class LayerKind(NamedTuple):
    name: str
    needs: Attention | Mixer | Compression


class Model:
    def __init__(self, config: Config) -> None:
        self.attention: list[Attention] = []
        self.mixers: list[Mixer] = []
        self.compressions: set[Compression] = set()
        self.served: list[tuple[str, LayerKind]] = []  # each after the layers that are of it
        self.warnings: list[str] = []
        sections = list(_language_sections(config))
        self.dtypes = self._dtypes(sections)
        self.kv_dtypes = ["same", *_quantized_cache(config)]
        self.fp8_weights = config.section("quantization_config").text("quant_method") == "fp8"
        self._read_language_model(sections[-1], any(s.has("vision_config") for s in sections))
        for tower in (s.section(name) for s in sections for name in _TOWER_SECTIONS if s.has(name)):
            try:
                self._read_stack(_with_usual_names(tower), Architecture(encoder=True))
            except UserError as error:
                self.warnings.append(f"{error} That part of the model gets no kernel.")
        for section in sections:
            for stack in _other_stacks(section, sections):
                self.warnings.append(f"{stack.where}: this part of the model gets no kernel.")
        if not (self.attention or self.mixers or self.compressions):
            raise UserError("\n".join([f"{config.where}: attngen can serve no layer.", *self.warnings]))

    def _dtypes(self, sections: list[Config]) -> list[str]:
        stored = next(filter(None, (section.text("dtype", "torch_dtype") for section in sections)), "")
        dtype = DTYPE.aliases.get(stored, stored)
        return [str(value) for value in ([dtype] if dtype in DTYPE.values else DTYPE.values)]

    def _read_language_model(self, config: Config, sees_images: bool) -> None:
        architecture = ARCHITECTURES.get(TEXT_TYPES.get(config.model_type, config.model_type))
        if architecture is None:
            what = (
                f"the model_type {quote(config.model_type)}"
                if config.model_type
                else "without a model_type, it"
            )
            self.warnings.append(
                f"{config.where}: {what} is not an architecture that gen-kernels knows. It gets what its "
                "fields imply; check that with `gen-kernels plan`."
            )
            masked = any(name.endswith("formaskedlm") for name in config.words("architectures"))
            architecture = Architecture(encoder=masked)
        has_spans = architecture.image_spans or config.fields.get("use_bidirectional_attention") == "vision"
        architecture = replace(architecture, image_spans=has_spans and sees_images)
        is_latent = latent_of(config.with_defaults(architecture.defaults)) is not None
        if is_latent and config.fields.get("head_dim") in (0, "0"):
            config = config.overridden(Config({"head_dim": None}, config.where))  # it has no single head size
        config = _with_usual_names(config.overridden(config.section("attn_config")))
        self._read_stack(config.with_defaults(architecture.defaults), architecture)
        if config.has("encoder_attention_heads"):
            heads = Config({"num_attention_heads": config.fields["encoder_attention_heads"]}, config.where)
            self._read_stack(config.overridden(heads), Architecture(encoder=True))

    def _read_stack(self, config: Config, architecture: Architecture) -> None:
        unserved: dict[str, list[int]] = defaultdict(list)
        served: dict[LayerKind, list[int]] = defaultdict(list)
        overrides = config.section("per_layer_config")
        by_layer = {
            int(key): overrides.section(key) for key in overrides.fields if key.isdecimal() and len(key) < 9
        }
        kinds = layer_kinds(config)
        beside = hybrid_layers(config, kinds)
        mixer = mixer_of(config) if beside or {LINEAR, MAMBA}.intersection(kinds) else None
        compressions = compressions_of(config, kinds)
        mixing = set(beside) if mixer else set()
        for index, kind in enumerate(kinds):
            if kind == NO_MIXER:
                continue
            if mixer and (kind == LINEAR or (kind == MAMBA and mixer.name == "mamba2")):
                mixing.add(index)
                continue
            if compression := compressions.get(index):
                self.compressions.add(compression)
                served[LayerKind(kind + ", with an indexer" * compression.has_indexer, compression)].append(
                    index
                )
                continue
            if kind not in (FULL, SLIDING, CHUNKED, SPARSE) and not (
                kind == BLOCK_SPARSE and can_choose_blocks(config)
            ):
                unserved[kind].append(index)
                continue
            layer = config.at_layer(index, (*_SYNONYMS, "v_head_dim"))
            layer = layer.overridden(by_layer[index]) if index in by_layer else layer
            attention = _attention(layer, architecture, kind)
            if obstacle := _obstacle(layer, attention):
                unserved[obstacle].append(index)
            else:
                served[LayerKind(kind, self._add(attention, config.where))].append(index)
        parts = {"the mixers beside the attention": [] if mixer else beside}
        if mixer and mixing:
            if mixer.obstacle:
                unserved[mixer.obstacle] = sorted(mixing)
            else:
                self.mixers.append(mixer)
                served[LayerKind(f"the mixer {mixer.name}", mixer)] = sorted(mixing)
                if not mixer.has_conv_kernel:
                    parts[f"the convolution of width {mixer.conv_width}"] = sorted(mixing)
        self.served += ((f"{config.where}: {_layers(layers)}", kind) for kind, layers in served.items())
        lacks = [f"{_layers(layers)} ({why})" for why, layers in unserved.items()]
        lacks += [f"{part} in {_layers(layers)}" for part, layers in parts.items() if layers]
        self.warnings += (f"{config.where}: attngen cannot serve {lack}." for lack in lacks)

    def _add(self, attention: Attention, where: str) -> Attention:
        size = attention.head_dim
        padded = replace(attention, head_dim=HeadDim(*(-(-n // _HEAD_STEP) * _HEAD_STEP for n in size)))
        if padded not in self.attention:
            self.attention.append(padded)
            if padded != attention:
                self.warnings.append(f"{where}: heads of size {size} must be padded to {padded.head_dim}.")
            if attention.latent and not attention.latent.has_kernels:
                self.warnings.append(
                    f"{where}: a latent cache of {attention.latent} channels has no kernels, so its keys and "
                    "values must be expanded."
                )
        return padded


def _language_sections(config: Config) -> Iterator[Config]:
    """From the whole config down to its language model."""
    yield config
    while name := next(filter(config.has, _TEXT_SECTIONS), None):
        inherited = TEXT_TYPES.get(config.model_type, config.model_type)
        config = config.section(name).with_defaults({"model_type": inherited})
        yield config


def _other_stacks(config: Config, read: list[Config]) -> Iterator[Config]:
    """The nested configs with attention heads that nothing reads, such as a talker's or a resampler's."""
    for name, fields in config.fields.items():
        if not isinstance(fields, dict) or name in (*_PARTS_OF_A_STACK, "quantization_config"):
            continue
        section = config.section(name)
        if any(section.where == other.where for other in read):
            continue
        is_tower = name in _TOWER_SECTIONS and config in read
        if not is_tower and section.has("num_attention_heads", *_SYNONYMS["num_attention_heads"]):
            yield section
        elif section.where.count(": ") < _DEEPEST_SECTION:
            yield from _other_stacks(section, read)


def _with_usual_names(config: Config) -> Config:
    found = {}
    for usual, names in _SYNONYMS.items():
        if name := next(filter(config.has, (usual, *names)), None):
            found[usual] = config.fields[name] if isinstance(config.fields[name], list) else config.size(name)
    return config.overridden(Config(found, config.where))


def _quantized_cache(config: Config) -> list[str]:
    quantization = config.section("quantization_config")
    scheme = quantization.section("kv_cache_scheme")
    if bits := scheme.size("num_bits"):
        formats = {(8, "float"): ["fp8"], (8, "int"): ["int8"], (4, "float"): ["nvfp4"]}
        return formats.get((bits, scheme.text("type") or ""), [])
    algorithm = quantization.text("kv_cache_quant_algo")
    return [algorithm] if algorithm in ("fp8", "int8", "nvfp4") else []


def _attention(config: Config, architecture: Architecture, kind: str) -> Attention:
    heads = config.size(*_HEADS_OF_KIND.get(kind, ()), "num_attention_heads")
    if heads is None:
        raise UserError(f"{config.where}: num_attention_heads is missing, so no head size follows from it.")
    alibi = config.flag("alibi")
    if architecture.encoder:
        generates = bool(config.flag("is_decoder"))
    else:
        generates = config.fields.get("use_bidirectional_attention") is not True
    return Attention(
        head_dim=_head_dim(config, heads, "swa_" if kind == SLIDING else "global_"),
        group=-(-heads // _kv_heads(config, heads, kind)),
        generates=generates,
        window=kind == SLIDING,
        alibi=(architecture.alibi if alibi is None else alibi) or _position_scheme(config) == "alibi",
        softcapping=config.number("attn_logit_softcapping", "attn_logit_softcap") > 0,
        sinks=_has_sinks(config, kind),
        chunks=kind == CHUNKED,
        key_ranges=architecture.image_spans,
        distance_bias=config.has("relative_attention_num_buckets"),
        latent=latent_of(config) if generates and kind in (FULL, SPARSE) else None,
        sparse=kind == SPARSE,
        pools_index_keys=scores_pooled_keys(config)
        if kind == BLOCK_SPARSE
        else kind == SPARSE and config.number("index_kpool", "index_pool_size") > 1,
        chooses_blocks=kind == BLOCK_SPARSE,
    )


def _has_sinks(config: Config, kind: str) -> bool:
    of_this_kind = "add_swa_attention_sink_bias" if kind == SLIDING else "add_full_attention_sink_bias"
    if (stated := next(filter(config.has, (of_this_kind, *_SINK_FIELDS)), None)) is not None:
        return bool(config.flag(stated))
    return config.model_type in WITH_SINKS and (kind == SLIDING or config.model_type != "mimo_v2_flash")


def _head_dim(config: Config, heads: int, prefix: str) -> HeadDim:
    """A field with the prefix is for layers of this kind alone."""
    qk = config.size(f"{prefix}head_dim", "head_dim")
    if config.has("qk_nope_head_dim"):  # latent attention, once its keys and values are expanded
        qk = int(config.number("qk_nope_head_dim") + config.number("qk_rope_head_dim"))
    if not qk:
        width = config.size("embed_dim", "hidden_size")
        if width is None or width % heads:
            cause = f"{heads} heads do not divide hidden_size {width}" if width else "so is hidden_size"
            raise UserError(f"{config.where}: head_dim is missing, and {cause}.")
        qk = width // heads
    return HeadDim(qk, config.size(f"{prefix}v_head_dim", "v_head_dim") or qk)


def _kv_heads(config: Config, heads: int, kind: str) -> int:
    multi_query = config.flag("multi_query") and not config.flag("new_decoder_architecture")
    if multi_query or config.text("attn_type") == "multiquery_attention":
        return 1
    return config.size(*_KV_HEADS_OF_KIND.get(kind, ()), "num_key_value_heads") or heads


def _position_scheme(config: Config) -> str:
    return config.text("position_embedding_type") or ""


def _obstacle(config: Config, attention: Attention) -> str | None:
    if max(attention.head_dim) > _LARGEST_HEAD:
        return f"heads of size {attention.head_dim}; the largest is {_LARGEST_HEAD}"
    if attention.sparse and (obstacle := indexer_obstacle(config, attention.latent)):
        return obstacle
    if config.number("attention_context_left"):
        return "chunks that overlap"
    is_relative = config.flag("relative_attention") or _position_scheme(config).startswith("relative")
    return "a position bias that depends on the tokens" if is_relative else None


def _layers(indices: list[int]) -> str:
    """Such as "layers 0-2, 4"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{'layer' if len(indices) == 1 else 'layers'} {listed}"
