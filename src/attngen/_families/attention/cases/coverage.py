"""Runs one kernel of a manifest on cases that reach all it serves."""

import random
from collections.abc import Callable, Iterator
from itertools import chain, combinations, count, islice

import torch

from attngen._core.errors import NoKernelError
from attngen._core.verifying.verdicts import Kernel, Mismatch, check_all
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED
from attngen._families.attention.cases.comparison import verify as verify_call
from attngen._families.attention.cases.pattern_sampling import PATTERNS
from attngen._families.attention.cases.sampling import EXCLUSIVE, Sampler, Variant, page_sizes

FAMILIES = ("prefill", "decode")

_FEWEST_CASES = 12
_BLEND_ATTEMPTS = 3

_NO_PATTERNS = dict.fromkeys(PATTERNS, False)
_NO_OTHER_OPTIONS = dict.fromkeys(
    ("alibi", "softcapping", "tree_mask", "beams", "ring", "quantized_output", "sage"), False
)
_FORMS = {
    "custom_mask": 3,
    "bias": 5,
    "key_blocks": 4,
}  # of a pattern that has several, each with code of its own
_PAIRS = 4
_WIDE_CASES = 3


def verify(kernel: Kernel, device: torch.device | str) -> None:
    check_all(kernel["name"], (described(call, kernel) for call in calls_for(kernel, device)))


def described(call: Call, kernel: Kernel) -> tuple[str, Callable[[], None]]:
    """The check of a call that must reach the kernel, after the text that names it."""
    chosen = _chosen(call, kernel)

    def check() -> None:
        if kernel["name"] not in chosen:
            raise Mismatch(f"{call.case}\n  is given to {', '.join(chosen)}")
        verify_call(call)

    return f"{call.case}\n  kernels: {', '.join(chosen)}", check


def calls_for(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    kinds = (basic_calls, pattern_calls, wide_calls, shared_tile_calls)
    return chain.from_iterable(calls(kernel, device) for calls in kinds)


def basic_calls(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    """The manifest's examples, which hold every value of every axis, blends of them, and each page size."""
    sampler, examples = Sampler(kernel), kernel["examples"]
    unseen_pages = {size: example for example in examples for size in page_sizes(example)}
    for index in range(max(_FEWEST_CASES, len(examples))):
        call = None if index < len(examples) else _blend(sampler, kernel, device, index, _plainest(kernel))
        call = call or Call(sampler.case(examples[index % len(examples)], index), device)
        if call.case.layout == PAGED:
            unseen_pages.pop(call.case.page_size, None)
        yield call
    for size, example in unseen_pages.items():
        yield Call(sampler.case(example, 1).but(page_size=size), device)


def pattern_calls(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    """Each mask, bias and key list that the kernel serves: alone, and then in pairs among other options."""
    sampler, shuffler = Sampler(kernel, "patterns"), random.Random(kernel["name"])
    served = [name for name in PATTERNS if any(example.get(name) for example in kernel["examples"])]
    indices = count(shuffler.randrange(_FEWEST_CASES))
    for name in served:
        alone = _NO_PATTERNS | {name: True}
        for index in islice(indices, _FORMS.get(name, 1)):
            # Without other options, the call may belong to a specialised kernel.
            call = _blend(sampler, kernel, device, index, alone | _NO_OTHER_OPTIONS)
            if call := call or _blend(sampler, kernel, device, index, alone):
                yield call
    pairs = [pair for pair in combinations(served, 2) if set(pair) not in map(set, EXCLUSIVE)]
    for pair in shuffler.sample(pairs, min(len(pairs), _PAIRS)):
        if call := _blend(sampler, kernel, device, next(indices), dict.fromkeys(pair, True)):
            yield call


def wide_calls(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    sampler = Sampler(kernel, "wide")
    for index, (qk, v) in enumerate(sampler.wide_sizes()[:_WIDE_CASES], 1):
        if call := _blend(
            sampler, kernel, device, index, _plainest(kernel) | {"head_dim": {"qk": qk, "v": v}}
        ):
            yield call


def shared_tile_calls(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    if kernel["tiles"].get("shares_tiles"):
        sampler = Sampler(kernel, "shared tiles")
        for has_long_ones in (False, True):
            call = Call(sampler.short_texts(sampler.blend(), has_long_ones), device)
            if _reaches(call, kernel):
                yield call


def _plainest(kernel: Kernel) -> Variant:
    """Patterns hide most keys from the other options, so blends have none if the kernel does without."""
    needs_one = all(any(example.get(name) for name in PATTERNS) for example in kernel["examples"])
    return {} if needs_one else _NO_PATTERNS


def _blend(
    sampler: Sampler, kernel: Kernel, device: torch.device | str, index: int, fixed: Variant
) -> Call | None:
    calls = (Call(sampler.case(sampler.blend(**fixed), index), device) for _ in range(_BLEND_ATTEMPTS))
    return next((call for call in calls if _reaches(call, kernel)), None)


def _reaches(call: Call, kernel: Kernel) -> bool:
    """A blend may belong to another kernel, or to none."""
    try:
        return kernel["name"] in _chosen(call, kernel)
    except NoKernelError:
        return False


def _chosen(call: Call, kernel: Kernel) -> list[str]:
    return call.explain(sm=None if call.device.type == "cuda" else kernel["sm"])
