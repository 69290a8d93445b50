"""Draws awkward cases for a backward kernel. The same kernel gets the same cases."""

import random
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from attngen._core.errors import NoKernelError
from attngen._core.verifying.decks import Decks
from attngen._core.verifying.verdicts import Kernel, Mismatch, check_all
from attngen._families.attention.cases.backward import comparison
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.pattern_sampling import with_patterns

Variant = dict[str, Any]

_FEWEST_CASES = 12
_FLAG_SHARE = 0.4
# From plain to hard. A crowd has tiles for every multiprocessor, so that no group of heads is split.
_SHAPES = ("even", "ragged", "uneven", "padded_ragged", "crowd", "padded")


class Sampler:
    """`held` and `step` are the rows of a tile and of a step, around whose multiples the lengths lie."""

    def __init__(self, name: str, held: int, step: int) -> None:
        self._held, self._step = held, step
        self.random = random.Random(name)
        self._decks = Decks(self.random)

    def case(self, variant: Variant, index: int) -> Case:
        deal, shape = self._decks.deal, _SHAPES[index % len(_SHAPES)]
        kv_heads = 4 if shape == "crowd" else deal("kv_heads", (1, 2, 3))
        is_ragged = "ragged" in shape or (shape == "crowd" and deal("ragged crowd", (True, False)))
        case = Case(
            self._lengths(shape),
            repeat={"even": 2, "crowd": 14}.get(shape, 1),
            dtype=variant["dtype"],
            heads=kv_heads * (2 if shape == "crowd" else deal("ratio", (1, 2, 3, 7))),
            kv_heads=kv_heads,
            dim=variant["head_dim"]["qk"],
            dim_v=variant["head_dim"]["v"],
            ragged_q=is_ragged,
            ragged_kv=is_ragged != (index >= len(_SHAPES) and index % 2),
            padded="padded" in shape,
            strided=deal("strided", (False, True)),
            scale=deal("scale", (None, None, 0.07)),
            sinks=deal("sinks", (False, False, True)),
            alibi=deal("alibi", ("head", "sequence")) if variant.get("alibi") else None,
            softcap=deal("softcap", (2.5, 30.0)) if variant.get("softcapping") else None,
            dropout=deal("dropout", (0.1, 0.5)) if variant.get("dropout") else None,
            return_softmax=deal("grad_lse", (None, "lse")),
            batch_invariant=shape == "padded_ragged",
            seed=index,
            **self._band(),
        )
        others = {
            "chunks": deal("chunks", (False, False, False, True)),
            "token_sinks": deal("token_sinks", (False, False, False, True)),
        }
        return with_patterns(case, variant | others, self._held, self._decks).but(bias_extent=None)

    def _lengths(self, shape: str) -> tuple[tuple[int, int], ...]:
        deal, held, step = self._decks.deal, self._held, self._step
        edges = [n + offset for n in (step, held, 2 * held, 3 * step) for offset in (-1, 0, 1)]
        queries, keys = (partial(deal, name, (1, 2, 17, *edges)) for name in ("queries", "keys"))
        longest = 4 * held + deal("odd", (0, 5, step - 1))
        if shape == "even":
            return ((longest, longest + deal("prefix", (0, 0, held + 3))),)
        if shape == "crowd":
            return (held + 1, 2 * held + 1), (step - 1, held + 7)
        lengths = [(queries(), keys()), (queries(), longest), (longest, keys()), (longest, longest)]
        return tuple(self.random.sample([*lengths, (queries(), 0), (0, self.random.choice((0, held)))], 6))

    def _band(self) -> dict[str, Any]:
        deal, held = self._decks.deal, self._held
        mask = deal("band", ("causal", "full", "causal", "window", "two-sided"))
        if mask in ("causal", "full"):
            return {"causal": mask == "causal"}
        left, right = deal("left", (0, 5, held - 1, held, 2 * held + 9)), deal("right", (1, held + 3))
        windows = [(left, 0)] if mask == "window" else [(left, right), (left, None), (None, right)]
        return {"causal": mask == "window", "window": self.random.choice(windows)}


def reaches(call: BackwardCall, kernel: Kernel) -> bool:
    try:
        return kernel["name"] in call.explain(sm=None if call.device.type == "cuda" else kernel["sm"])
    except NoKernelError:
        return False


def calls_for(kernel: Kernel, device: torch.device | str) -> Iterator[BackwardCall]:
    """The examples, which hold every value of every axis, then blends of the options, and coarse rows."""
    sampler = Sampler(kernel["name"], kernel["tiles"]["held"], kernel["tiles"]["rows"])
    examples = kernel["examples"]
    flags = [axis for axis, values in kernel["serves"].items() if values == [False, True]]
    for index in range(max(_FEWEST_CASES, 2 * len(examples))):
        example = examples[index % len(examples)]
        blend = example | {flag: sampler.random.random() < _FLAG_SHARE for flag in flags}
        blend["head_dim"] = {side: size - 8 * (index % 3) for side, size in example["head_dim"].items()}
        for variant in (example,) if index < len(examples) else (blend, example):
            case = sampler.case(variant, index).but(backend=kernel["backend"])
            if min(case.dim, case.dim_v or 0) > 0 and reaches(
                call := BackwardCall(case, device, ["sinks"]), kernel
            ):
                yield call
                break
        else:
            raise Mismatch(f"{case}\n  is not given to {kernel['name']}")
    plainest = sampler.case(examples[0], 1).but(
        backend=kernel["backend"], sinks=False, token_sinks=False, scale=0.07
    )
    for case in (plainest.but(bias="fp32", bias_axes="hq"), plainest):
        if reaches(call := BackwardCall(case, device, coarse=True), kernel):
            yield call
            break


def check_calls(kernel: Kernel, calls: Iterable[BackwardCall]) -> None:
    check_all(kernel["name"], ((repr(call.case), partial(comparison.verify, call)) for call in calls))


def verify(kernel: Kernel, device: torch.device | str) -> None:
    check_calls(kernel, calls_for(kernel, device))
