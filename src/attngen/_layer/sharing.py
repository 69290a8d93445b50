"""When `shared_prefixes` is worth passing unasked: it costs each layer a little even if nothing is shared."""

import functools

import torch

from attngen._core import library, planning
from attngen._families.attention.reference.shared_prefixes import MOST_REQUESTS
from attngen._families.attention.shared_prefixes import is_built

FEWEST_DECODES = 8


def may_pay(decodes: int, requests: int) -> bool:
    """`decodes` counts those of a batch's requests that have only a token or a few drafts."""
    return decodes >= FEWEST_DECODES and requests <= MOST_REQUESTS


def has_kernel(device: torch.device) -> bool:
    """A spec may lack the family."""
    if planner := planning.active_planner():
        return bool(planner.sm or planner.device is not None) and _is_built(planner.sm, planner.device or 0)
    return device.type != "cuda" or _is_built(0, device.index)


# As torch.compiler.assume_constant_result does, which would import the compiler.
vars(has_kernel)["_dynamo_marked_constant"] = True

_is_built = functools.cache(is_built)
library.forget_on_reload(_is_built.cache_clear)
