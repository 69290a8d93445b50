"""Shared prefixes, which the back ends use unasked."""

import torch

import attngen
from attngen._families.attention.reference.shared_prefixes import FEWEST_KEYS, MOST_REQUESTS
from attngen._layer.sharing import may_pay
from attngen.integrations._serving.planning import blank, has_kernels

__all__ = ["FEWEST_KEYS", "MOST_REQUESTS", "can_find_prefixes", "may_pay"]


def can_find_prefixes(device: torch.device) -> bool:
    """A spec may lack the family, which costs only speed."""
    return has_kernels(device, attngen.find_shared_prefixes, blank(1, 1), blank(1), page_size=1)
