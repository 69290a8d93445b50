"""The calls that a kernel is timed on: a spread of what its family serves, with the options it needs."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from attngen._core.verifying.verdicts import Kernel
from attngen._core.verifying.workloads import Kind, Workload, Workloads
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PACKED, PAGED, Case

_BEAMS = 4
_SEPARATE = "separate_q_k_v"
# Backward kernels do not have these axes.
_UNLESS_LISTED: Kind = {
    "layout": [_SEPARATE],
    "mask": ["causal", "full"],
    "kv_dtype": ["same"],
    "beams": [False],
}


class _Shape(NamedTuple):
    lengths: tuple[tuple[int, int], ...]  # queries and keys
    repeat: int
    group: int  # query heads for each KV head
    kv_heads: int
    page_size: int
    masks: tuple[str, ...] = ("causal", "window", "full")  # in order of preference
    is_paged: bool = True  # given the choice, or else with keys apart from its queries


def _prompts(*lengths: int) -> tuple[tuple[int, int], ...]:
    return tuple((length, length) for length in lengths)


def _steps(*lengths: int) -> tuple[tuple[int, int], ...]:
    return tuple((1, length) for length in lengths)


# No length is a multiple of a tile, and no two shapes fill the card alike.
_SHAPES = {
    "prefill": {
        "short": _Shape(_prompts(97, 311, 742, 1290), 3, 4, 8, 16, is_paged=False),
        "medium": _Shape(_prompts(1900), 3, 1, 16, 64, ("full", "window", "causal"), is_paged=False),
        "long": _Shape(_prompts(9001), 1, 8, 1, 64),
        "chunk": _Shape(((1000, 6500),), 1, 7, 4, 16),
    },
    "backward": {
        "short": _Shape(_prompts(97, 311, 742, 1290), 3, 4, 8, 16, is_paged=False),
        "medium": _Shape(_prompts(1900), 3, 1, 16, 64, ("full",), is_paged=False),
        "long": _Shape(_prompts(6001), 1, 4, 4, 64, is_paged=False),
    },
    "decode": {
        "few": _Shape(_steps(1500), 4, 16, 2, 16),
        "many": _Shape(_steps(130, 420, 777, 1490), 32, 4, 4, 16),
        "medium": _Shape(_steps(2100, 5003), 12, 7, 4, 64),
        "long": _Shape(_steps(41_000), 1, 1, 8, 64),
    },
}

# What a flag becomes if the kernel gets no call without it.
_OPTIONS: dict[str, dict[str, Any]] = {
    "alibi": {"alibi": "head"},
    "softcapping": {"softcap": 30.0},
    "return_softmax": {"return_softmax": "lse"},
    "sinks": {"sinks": True},
    "tree_mask": {"tree_words": 1},
    "beams": {"beams": _BEAMS},
    "ring": {"ring_slack": 0},
    "quantized_output": {"out_dtype": "fp8"},
    "chunks": {"chunk_size": 2048},
    "key_ranges": {"key_ranges": "spans"},
    "custom_mask": {"mask": "bits", "mask_block": (128, 128), "mask_axes": "q", "bits_axes": "q"},
    "bias": {"bias": "same", "bias_axes": "q", "aligned_bias": True},
    "distance_bias": {"distance_reach": 128},
    "fine_mask": {"mask": "blocks", "mask_block": (64, 64)},
    "token_sinks": {"token_sinks": True},
    "key_blocks": {"key_lists": "sequence", "key_block_size": 64},
    "dropout": {"dropout": 0.1},
    "fast_fp8": {"fast_fp8": True},
    "sage": {"sage": "qkv"},
    "skip_softmax": {"skip_softmax": (0.5, 0.5)},
}


def workloads(kernel: Kernel, kinds: list[Kind], device: torch.device) -> Workloads:
    make = BackwardCall if kernel["family"] == "backward" else Call
    for name, case in cases(kernel, kinds):
        operation, arguments, options = make(case, device).bind()
        yield name, Workload(partial(operation, *arguments, **options))


def cases(kernel: Kernel, kinds: list[Kind]) -> Iterator[tuple[str, Case]]:
    kinds = [_UNLESS_LISTED | kind for kind in kinds]
    for index, (name, shape) in enumerate(_SHAPES[kernel["family"]].items()):
        mask = next(mask for mask in shape.masks if any(mask in kind["mask"] for kind in kinds))
        usable = [kind for kind in kinds if mask in kind["mask"]]
        yield name, _case(shape, usable[index % len(usable)], mask).but(backend=kernel["backend"])


def _case(shape: _Shape, kind: Kind, mask: str) -> Case:
    variant = {axis: values[0] for axis, values in kind.items()}
    apart = (layout for layout in (PAGED, _SEPARATE) if shape.is_paged and layout in kind["layout"])
    layout = next(apart, variant["layout"])
    lengths, repeat = shape.lengths, shape.repeat
    if variant.get("rows", 16) > 16:  # only several tokens of a request fill a wide tile
        lengths = tuple((variant["rows"] // shape.group, keys) for _, keys in lengths)
    if layout == PACKED:
        lengths = tuple((queries, queries) for queries, _ in lengths)
    if variant["beams"]:
        repeat += -repeat % _BEAMS
    case = Case(
        lengths,
        repeat,
        layout=layout,
        dtype=variant["dtype"],
        kv_dtype=variant["kv_dtype"],
        heads=shape.group * shape.kv_heads,
        kv_heads=shape.kv_heads,
        dim=variant["head_dim"]["qk"],
        dim_v=variant["head_dim"]["v"],
        ragged_q=len({queries for queries, _ in lengths}) > 1,
        ragged_kv=layout not in (PAGED, PACKED) and len(lengths) > 1,
        page_size=shape.page_size,
        filler=0.0,
        causal=mask != "full",
        window=(1023, 0) if mask == "window" else None,
        variant=None if variant.get("variant", "none") == "none" else variant["variant"],
    )
    if case.is_8_bit or case.kv_dtype != "same":
        case = case.but(cache_scales="one", q_scales="one" if case.is_8_bit else None)
    return case.but(
        **{name: x for flag, on in _OPTIONS.items() if variant.get(flag) for name, x in on.items()}
    )
