"""Writes what models need as a spec."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from attngen_families.axes import Axis, HeadDim, Value
from attngen_families.errors import UserError, quote, suggest
from attngen_families.registry import families
from attngen_generator import files
from attngen_generator.console import console
from attngen_generator.spec.models import config
from attngen_generator.spec.models.latent import Latent
from attngen_generator.spec.models.mixers import Mixer
from attngen_generator.spec.models.model import Attention, Model
from attngen_generator.spec.models.sparsity import Compression
from attngen_generator.spec.models.training import training_entries

_HEADER = "# Derived by gen-kernels --model, which may write it anew. To add to it, extend it.\n"
_NARROW_ROWS, _WIDE_ROWS = 16, 32
_LARGEST_WIDE_HEAD = 128
_LARGEST_INVERTED_HEAD = 128

_Entry = dict[str, Any]


def read_model(path: Path) -> Model:
    """Its warnings are printed."""
    model = Model(config.read(path))
    for warning in model.warnings:
        console.print(f"Warning: {warning}")
    return model


def spec_text(models: Sequence[Model], additions: Mapping[str, Sequence[str]]) -> str:
    """`additions` are values, by axis, that the configs do not call for."""
    sections: dict[str, list[_Entry]] = {}
    for model in models:
        for family, entry in _entries(model):
            _include(entry, sections.setdefault(family, []))
    _add(additions, sections)
    dumper = type("Dumper", (yaml.SafeDumper,), {"ignore_aliases": lambda *_: True})
    spec = {"version": 1, **sections}
    return _HEADER + yaml.dump(spec, Dumper=dumper, sort_keys=False, default_flow_style=None, width=110)


def write_spec(text: str, path: Path) -> None:
    if path.is_file() and (old := path.read_bytes()) and not old.startswith(_HEADER.encode()):
        raise UserError(f"{path} exists, and --write-spec did not write it. Remove it, or name another file.")
    with files.naming(path):
        path.write_text(text, encoding="utf-8")


def needs_by_layer(model: Model) -> Iterator[tuple[str, list[tuple[str, _Entry]]]]:
    """Each kind of layer in words, with the families and matrices that it calls for."""
    for layers, kind in model.served:
        matrices = [(family, entry["matrix"]) for family, entry in _entries_for(model, kind.needs)]
        yield f"{layers} ({kind.name})", matrices


def _entries(model: Model) -> Iterator[tuple[str, _Entry]]:
    kinds: list[Attention | Compression | Mixer] = [
        *model.attention,
        *sorted(model.compressions),
        *model.mixers,
    ]
    for needs in kinds:
        yield from _entries_for(model, needs)


def _entries_for(model: Model, needs: Attention | Compression | Mixer) -> Iterator[tuple[str, _Entry]]:
    if isinstance(needs, Attention):
        return _attention_entries(model, needs)
    return (
        _compression_entries(model, needs) if isinstance(needs, Compression) else _mixer_entries(model, needs)
    )


def _mixer_entries(model: Model, mixer: Mixer) -> Iterator[tuple[str, _Entry]]:
    axes = {"dtype": model.dtypes, "mixer": [mixer.name], "key_dim": [mixer.kernel_key_dim]}
    yield "linear", {"matrix": axes}
    others = ["linear_step", *["causal_conv"] * mixer.has_conv_kernel, "gated_norm"]
    yield from ((family, {"matrix": {}}) for family in others)


def _attention_entries(model: Model, attention: Attention) -> Iterator[tuple[str, _Entry]]:
    # Callers drop a mask that hides nothing: the causal one for one query, a window for few keys.
    masks = ["full", *["causal"] * attention.generates, *["window"] * (attention.window or attention.chunks)]
    scores = {"alibi": attention.alibi, "softcapping": attention.softcapping}
    latent = attention.latent if attention.latent and attention.latent.has_kernels else None
    matrix: _Entry = {
        "dtype": model.dtypes,
        "head_dim": [_written(attention.head_dim)],
        **({"kv_dtype": model.kv_dtypes} if attention.generates and not latent else {}),
        **({"return_softmax": [False, True]} if latent else {}),  # a cached prefix is merged in chunks
        "mask": masks,
        **{flag: [value] for flag, value in {**scores, "sinks": attention.sinks}.items()},
    }
    # The specialised kernel gets every variant, so it takes the general one's place.
    yield "prefill", {"matrix": matrix, "specialize": {"kv_dtype": "same", **scores}}
    yield "prefill", {"matrix": _with_patterns(matrix, attention)}
    if attention.generates:
        wide = attention.group > _NARROW_ROWS and max(attention.head_dim) <= _LARGEST_WIDE_HEAD
        matrix = {**matrix, "rows": [_WIDE_ROWS if wide else _NARROW_ROWS]}
        yield "decode", {"matrix": matrix}
        yield "decode", {"matrix": _with_patterns(matrix, attention)}
        yield "append_kv", {"matrix": {"dtype": model.dtypes}}
        yield from ((family, {"matrix": {}}) for family in ("agenda", "shared_prefixes"))
    if latent:
        yield from _latent_entries(model, latent, attention.sparse)
    if attention.chooses_blocks:
        yield "decode", {"matrix": {**matrix, "key_blocks": [True]}}
        if max(attention.head_dim) <= _LARGEST_INVERTED_HEAD:
            yield "query_lists", {"matrix": {"dtype": model.dtypes, "kv_dtype": model.kv_dtypes}}
        yield from ((family, {"matrix": {}}) for family in ("topk", "gated_norm"))
    if attention.chooses_blocks and attention.pools_index_keys:
        yield from (("indexer", {"matrix": {"format": ["fp8"]}}), ("index_cache", {"matrix": {}}))
    if attention.chooses_blocks or attention.pools_index_keys:  # which writes the index keys
        yield "compress_kv", {"matrix": {}}


def _compression_entries(model: Model, compression: Compression) -> Iterator[tuple[str, _Entry]]:
    formats = ["same", *compression.kv_dtypes]
    yield (
        "mla",
        {"matrix": {"dtype": model.dtypes, "kv_dtype": formats, "latent_dim": [512], "rope_dim": [0]}},
    )
    yield "mla_cache", {"matrix": {"dtype": model.dtypes}}
    yield from ((family, {"matrix": {}}) for family in ["gated_norm", *["compress_kv"] * compression.pools])
    if compression.has_indexer:
        yield "append_kv", {"matrix": {"dtype": model.dtypes}}  # which rotates its queries
        yield "indexer", {"matrix": {"format": ["fp8"]}}
        yield from ((family, {"matrix": {}}) for family in ("index_cache", "topk"))


def _latent_entries(model: Model, latent: Latent, sparse: bool) -> Iterator[tuple[str, _Entry]]:
    formats = [kv_dtype for kv_dtype in model.kv_dtypes if kv_dtype in ("same", "fp8")]
    widths = {"latent_dim": [latent.latent_dim], "rope_dim": [latent.rope_dim]}
    # A rule drops the packed format where the dtype or the widths do not allow it.
    yield "mla", {"matrix": {"dtype": model.dtypes, "kv_dtype": formats + ["packed"] * sparse, **widths}}
    yield "mla_cache", {"matrix": {"dtype": model.dtypes}}
    if sparse:
        yield "indexer", {"matrix": {"format": ["fp8"]}}
    others = [
        "mla_schedule",
        "merge",
        *["index_cache", "topk"] * sparse,
        *["gapped_gemm"] * model.fp8_weights,
    ]
    yield from ((family, {"matrix": {}}) for family in others)


def _with_patterns(matrix: _Entry, attention: Attention) -> _Entry:
    """An entry of its own, so that plain calls keep their smaller kernels."""
    needed = attention.patterns
    if not needed:  # Transformers may bring any mask or bias, but never to a paged cache
        matrix = {axis: values for axis, values in matrix.items() if axis != "kv_dtype"}
        matrix["layout"] = ["separate_q_k_v"]
    return {**matrix, **{flag: [False, True] for flag in (*needed, "custom_mask", "bias")}}


def _include(entry: _Entry, entries: list[_Entry]) -> None:
    """Joins it to an entry that differs on one axis at most, if there is one."""
    matrix = entry["matrix"]
    for other in entries:
        if other.get("specialize") == entry.get("specialize") and other["matrix"].keys() == matrix.keys():
            differing = [axis for axis in matrix if matrix[axis] != other["matrix"][axis]]
            if len(differing) <= 1:
                other["matrix"].update(
                    {axis: _union(other["matrix"][axis], matrix[axis]) for axis in differing}
                )
                return
    entries.append(entry)


def _add(additions: Mapping[str, Sequence[str]], sections: dict[str, list[_Entry]]) -> None:
    optional = [name for name, family in families().items() if all(axis.default for axis in family.axes)]
    try:
        for family in map(Axis("family", (*optional, "backward")).parse, additions.get("family", ())):
            if family != "backward":
                sections.setdefault(str(family), [{"matrix": {}}])
                continue
            for name, entry in training_entries(sections.get("prefill", [])):
                _include(entry, sections.setdefault(name, []))
        for name, texts in additions.items():
            if name != "family":
                _add_values(name, texts, sections)
    except UserError as error:
        raise UserError(f"--with: {error}") from None


def _add_values(name: str, texts: Sequence[str], sections: dict[str, list[_Entry]]) -> None:
    axes = [(axis, entries) for family, entries in sections.items() for axis in families()[family].axes]
    known = dict.fromkeys(["family", *(axis.name for axis, _ in axes)])
    if name not in known:
        raise UserError(f"{quote(name)} is not an axis of these models' families. {suggest(name, known)}")
    for text in texts:
        _add_value(text, [(axis, entries) for axis, entries in axes if axis.name == name])


def _add_value(text: str, axes: list[tuple[Axis, list[_Entry]]]) -> None:
    """Not every family knows every value: prefill has the dtype fp8, and append_kv does not."""
    refusals = []
    for axis, entries in axes:
        try:
            value = _written(axis.parse(text))
        except UserError as refusal:
            refusals.append(refusal)
            continue
        for matrix in (entry["matrix"] for entry in entries):
            if axis.name in matrix or axis.name != "kv_dtype":  # an encoder has no cache
                matrix[axis.name] = _union(matrix.get(axis.name, axis.default), [value])
    if len(refusals) == len(axes):
        raise refusals[0]


def _union(first: Sequence[object], second: Sequence[object]) -> list[object]:
    return list(dict.fromkeys([*first, *second]))


def _written(value: Value) -> object:
    if isinstance(value, HeadDim):
        return value.qk if value.qk == value.v else str(value)
    return value
