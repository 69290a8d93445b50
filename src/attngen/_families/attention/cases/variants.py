"""Gives one of the spec's own variants random arguments, within the ranges that the spec declares."""

import torch
from torch import Tensor

from attngen._families.attention.cases.case import Case
from attngen._families.attention.reference.variant import array_shape
from attngen._families.attention.variant import Argument, BoundVariant, Variant, definition


def random_variant(case: Case, q: Tensor) -> BoundVariant:
    variant, random = Variant(str(case.variant)), torch.Generator().manual_seed(case.seed + 2)
    arguments: dict[str, Tensor | float] = {}
    for argument in definition(variant._text).arguments:
        values = _values(argument, _shape(argument, case, q), random)
        arguments[argument.name] = values.to(q.device) if argument.per else values.item()
    return variant(**arguments)


def _shape(argument: Argument, case: Case, q: Tensor) -> list[int]:
    if argument.per == "key":
        return [1 if case.strided else case.batch, case.longest_keys]
    return array_shape(argument.per, q, case.batch) if argument.per else []


def _values(argument: Argument, shape: list[int], random: torch.Generator) -> Tensor:
    low, high = argument.low, argument.high
    if argument.type == "int":
        return torch.randint(int(low), int(high) + 1, shape, generator=random).int()
    return (low + (high - low) * torch.rand(shape, generator=random, dtype=torch.float64)).float()
