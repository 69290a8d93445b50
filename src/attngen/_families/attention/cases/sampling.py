"""Draws awkward cases for a kernel, from its entry in the manifest. The same kernel gets the same cases."""

import random
from collections.abc import Sequence
from typing import Any

from attngen._core.verifying.decks import Decks
from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention.cases.case import CACHE_LAYOUTS, CHANNEL_STEPS, PACKED, PAGED, Case
from attngen._families.attention.cases.pattern_sampling import with_patterns
from attngen._families.attention.cases.precision import with_precision
from attngen_families.attention.axes import RULES

Variant = dict[str, Any]
Lengths = list[tuple[int, int]]

# Counted in query rows, which are tokens times grouped heads.
_NARROW_DECODE_ROWS = 16
_SURELY_DECODE_ROWS = 32
_SURELY_PREFILL_ROWS = 257
_FEWEST_MULTIPROCESSORS = 14

_RATIOS = (1, 3, 4, 7, 16, 32)
_PAGE_SIZES = (1, 2, 3, 4, 8, 16, 48, 64, 256)
_PAGED_ONLY = ("tree_mask", "beams", "ring", "key_blocks")
# Pairs of flags that no call has both of.
EXCLUSIVE = tuple(tuple(rule.when) for rule in RULES if list(rule.when.values()) == [[True], [True]])
_BEAMS = 3
_MOST_DRAWS = 200
_FLAG_SHARE = 0.4

_SHORT_TEXTS = (0, 1, 2, 15, 16, 17, 31, 32, 33, 48)

_WIDEST_V = 256  # of one launch
_WIDE_SIZES = ((512, 512), (264, 264), (512, 72), (328, 440), (200, 512), (72, 296), (256, 264))

# From plain to hard, so that the first case to fail is the easiest to understand.
_SHAPES = ("even", "ragged", "uneven", "padded_ragged", "crowd", "padded")


class Sampler:
    def __init__(self, kernel: Kernel, purpose: str = "") -> None:
        self._kernel, self._tiles = kernel, kernel["tiles"]
        self._is_decode = kernel["family"] == "decode"
        self._random = random.Random(kernel["name"] + purpose)
        self._decks = Decks(self._random)
        self._deal = self._decks.deal

    def blend(self, **fixed: Any) -> Variant:
        """A possible variant with any other values that the kernel serves, and a size among its examples'.

        If none is possible, it is the first example.
        """
        blends = (self._any_blend(fixed) for _ in range(_MOST_DRAWS))
        return next(filter(_is_possible, blends), self._kernel["examples"][0])

    def wide_sizes(self) -> list[tuple[int, int]]:
        """Head sizes above 256 that may lead to the kernel, in any order. A spec need not list them."""
        sizes = [size for size in _WIDE_SIZES if (size[0] > _WIDEST_V) == (self._tiles["dim_qk"] > _WIDEST_V)]
        is_widest = self._tiles["dim_v"] == _WIDEST_V and not _is_8_bit(self._kernel["examples"][0])
        return self._random.sample(sizes, len(sizes)) if is_widest else []

    def _any_blend(self, fixed: Variant) -> Variant:
        examples = self._kernel["examples"]
        variant = {axis: self._random.choice(examples)[axis] for axis in examples[0]}
        qk, v = (sorted(example["head_dim"][side] for example in examples) for side in ("qk", "v"))
        sizes = range(qk[0], min(qk[-1], v[-1]) + 1, _channel_step(variant))
        if sizes and self._random.random() < 0.5:
            variant["head_dim"] = dict.fromkeys(("qk", "v"), self._random.choice(sizes))
        # A general kernel also serves flags that its spec does not list together.
        flags = [axis for axis, values in self._kernel["serves"].items() if values == [False, True]]
        variant |= {flag: self._random.random() < _FLAG_SHARE for flag in flags} | fixed
        step = _channel_step(variant)
        return variant | {"head_dim": {side: -(-n // step) * step for side, n in variant["head_dim"].items()}}

    def case(self, variant: Variant, index: int) -> Case:
        shape = _SHAPES[index % len(_SHAPES)]
        ratio = self._ratio(variant, shape)
        kv_heads = 2 if shape == "crowd" else 1 if ratio > 8 else self._deal("kv_heads", (1, 2, 3))
        lengths = self._lengths(variant, shape, ratio)
        if self._is_decode and max(queries for queries, _ in lengths) * ratio > _SURELY_DECODE_ROWS:
            # Two tiles of rows are decoded only if each has a multiprocessor, even on a small card.
            kv_heads = min(kv_heads, _FEWEST_MULTIPROCESSORS // (2 * len(lengths) * self._repeat(shape)))
        ragged = "ragged" in shape or (shape == "crowd" and self._deal("ragged crowd", (True, False)))
        case = Case(
            lengths=tuple((q, q if variant["layout"] == PACKED else kv) for q, kv in lengths),
            repeat=self._repeat(shape),
            layout=variant["layout"],
            dtype=variant["dtype"],
            kv_dtype=self._cache_format(variant["kv_dtype"]),
            heads=ratio * kv_heads,
            kv_heads=kv_heads,
            dim=variant["head_dim"]["qk"],
            dim_v=variant["head_dim"]["v"],
            ragged_q=ragged,
            ragged_kv=variant["layout"] not in (PAGED, PACKED)
            and ragged != (index >= len(_SHAPES) and index % 2),
            padded="padded" in shape,
            strided=self._deal("strided", (False, True)),
            batch_invariant=self._is_invariant(variant, shape),
            backend=self._kernel["backend"],
            seed=index,
            **self._score_options(variant),
            **(self._cache_options(variant) if variant["layout"] == PAGED else {}),
            **self._output_options(variant),
        )
        case = with_precision(case, variant, self._decks)
        return with_patterns(case, variant, self._tiles["keys"], self._decks)

    def short_texts(self, variant: Variant, has_long_ones: bool) -> Case:
        """So many sequences, and so short, that they share tiles."""
        tokens = (*_SHORT_TEXTS, *((49, 97, 150) if has_long_ones else ()))
        keys = tokens if variant["layout"] == PACKED else self._random.sample(tokens, len(tokens))
        case = self.case(variant, _SHAPES.index("ragged"))
        lengths = tuple(zip(tokens, keys, strict=True))
        return case.but(lengths=lengths, repeat=4, heads=8, kv_heads=8, batch_invariant=False)

    def _cache_format(self, kv_dtype: str) -> str:
        return self._deal("FP8 format", ("fp8", "e5m2")) if kv_dtype == "fp8" else kv_dtype

    def _key_tile(self) -> int:
        """A decode kernel's keys have two edges: a warp's step, and a round of all its warps."""
        warps = self._deal("warps", (1, self._tiles["threads"] // 32)) if self._is_decode else 1
        return int(self._tiles["keys"] * warps)

    def _ratio(self, variant: Variant, shape: str) -> int:
        if shape == "crowd":
            return 4
        ratio = self._deal("ratio", _RATIOS)
        return 8 if ratio > variant.get("rows", ratio) else ratio

    def _repeat(self, shape: str) -> int:
        """A crowd has several tiles for every SM. Each batch is a whole number of beams."""
        if shape == "crowd":
            return 120 if self._is_decode else 15
        return _BEAMS if shape == "even" else 1

    def _lengths(self, variant: Variant, shape: str, ratio: int) -> Lengths:
        keys = self._key_tile()
        edges = (1, 2, 17, keys - 1, keys, keys + 1, 2 * keys - 1, 2 * keys, 2 * keys + 1, 3 * keys + 8)
        longest, shorter = self._query_lengths(variant, shape, ratio)
        several_tiles = self._deal("long", (1531, 4099) if self._is_decode else (0, keys, 5 * keys + 3))
        if shape == "even":
            return [(longest, longest + several_tiles)]
        lengths = [
            (longest, self._deal("keys", edges)),
            (self._random.choice(shorter), self._deal("keys", edges)),
        ]
        if shape == "crowd":
            return [*lengths, (longest, 4 * keys + 5)]
        longest_walk = 15 if self._tiles.get("splits_keys") else 9  # long enough to be split
        lengths += [
            (longest, longest + several_tiles),
            (self._random.choice(shorter), longest_walk * keys + self._deal("keys", edges)),
            (self._random.choice((1, longest)), 0),
            (0, self._random.choice((0, keys))),
        ]
        return self._random.sample(lengths, len(lengths))

    def _query_lengths(self, variant: Variant, shape: str, ratio: int) -> tuple[int, Sequence[int]]:
        """A longest length that leads to the kernel's family, and awkward ones up to it."""
        if self._is_decode:
            low = 1 if variant["rows"] == _NARROW_DECODE_ROWS else _NARROW_DECODE_ROWS // ratio + 1
            high = self._most_decode_rows(variant, shape) // ratio
            longest = self._random.choice((low, high, self._random.randint(low, high)))
            return longest, range(1, longest + 1)
        rows = self._tiles["rows"]
        edges = [
            tiles * rows // group + step for tiles in (1, 2, 3) for group in (1, ratio) for step in (-1, 0, 1)
        ]
        longest = self._random.choice([n for n in (*edges, 300) if n * ratio >= _SURELY_PREFILL_ROWS])
        return longest, [n for n in (1, 2, 63, 64, 65, *edges) if 0 < n <= longest]

    def _is_invariant(self, variant: Variant, shape: str) -> bool:
        return shape == "padded_ragged" and variant.get("rows", _NARROW_DECODE_ROWS) == _NARROW_DECODE_ROWS

    def _most_decode_rows(self, variant: Variant, shape: str) -> int:
        """A request spans two wide tiles only in a small batch, and two narrow ones only if invariant."""
        if variant["rows"] == _NARROW_DECODE_ROWS:
            return _SURELY_DECODE_ROWS if self._is_invariant(variant, shape) else _NARROW_DECODE_ROWS
        return _SURELY_DECODE_ROWS * (1 if shape == "crowd" else 2)

    def _score_options(self, variant: Variant) -> dict[str, Any]:
        options: dict[str, Any] = {"causal": variant["mask"] != "full", "sinks": variant["sinks"]}
        options["scale"] = self._deal("scale", (None, None, 0.07))
        if variant["mask"] == "window":
            keys = self._key_tile()
            left = self._deal("left", (0, 5, keys - 1, keys, 2 * keys + 9, 700))
            options["window"] = (left, 0)
            if not variant["tree_mask"] and self._deal("two-sided", (False, True)):
                right = self._deal("right", (1, keys + 3))
                windows = [(left, right), (left, None)] + ([] if variant["ring"] else [(None, right)])
                options |= {"causal": False, "window": self._random.choice(windows)}
        if variant["alibi"]:
            options["alibi"] = self._deal("alibi", ("head", "sequence"))
        if variant.get("variant", "none") != "none":
            options["variant"] = variant["variant"]
        if variant["softcapping"]:
            options["softcap"] = self._deal("softcap", (2.5, 30.0))
        if variant.get("dropout"):
            options["dropout"] = self._deal("dropout", (0.1, 0.5))
        if variant["return_softmax"]:
            options["return_softmax"] = self._deal("return_softmax", ("lse", "stats"))
        return options

    def _cache_options(self, variant: Variant) -> dict[str, Any]:
        pages = page_sizes(variant)
        options: dict[str, Any] = {
            "page_size": self._deal(f"pages {pages}", pages),
            "cache_layout": self._deal("cache_layout", CACHE_LAYOUTS),
            "cache_scales": self._deal("cache_scales", (None, "one", "head", "sequence")),
            "beams": _BEAMS * variant["beams"],
        }
        if variant["tree_mask"]:  # the narrower masks leave long requests plain causal
            options["tree_words"] = self._deal("tree_words", (1, 2) if self._is_decode else (3, 20))
        if variant["ring"]:
            options["kept_tokens"], options["ring_slack"] = self._deal(
                "ring", ((0, 0), (4, 7), (3, None), (150, 0))
            )
        return options

    def _output_options(self, variant: Variant) -> dict[str, Any]:
        if not variant["quantized_output"]:
            return {}
        fits_nvfp4 = variant["head_dim"]["v"] % CHANNEL_STEPS["nvfp4"] == 0
        return {"out_dtype": self._deal("out_dtype", ("fp8", "nvfp4")) if fits_nvfp4 else "fp8"}


def page_sizes(variant: Variant) -> tuple[int, ...]:
    return _PAGE_SIZES if variant["layout"] == PAGED else ()


def _is_8_bit(variant: Variant) -> bool:
    return variant["dtype"] in ("fp8", "int8")


def _channel_step(variant: Variant) -> int:
    return CHANNEL_STEPS[variant["dtype" if _is_8_bit(variant) else "kv_dtype"]]


def _is_possible(variant: Variant) -> bool:
    layout, mask, sizes = variant["layout"], variant["mask"], variant["head_dim"]
    return not (
        (layout != PAGED and any(variant.get(option) for option in _PAGED_ONLY))
        or (layout != PAGED and variant["quantized_output"] and not _is_8_bit(variant))
        or (not _is_8_bit(variant) and (variant.get("sage") or variant.get("fast_fp8")))
        or (layout == PAGED and variant.get("sage"))
        or (layout in (PACKED, "contiguous_q_kv") and sizes["qk"] != sizes["v"])
        or (variant["tree_mask"] and (mask == "full" or variant.get("variant", "none") != "none"))
        or (variant["ring"] and mask != "window")
        or any(variant.get(one) and variant.get(other) for one, other in EXCLUSIVE)
    )
