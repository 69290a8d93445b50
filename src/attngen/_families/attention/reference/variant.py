"""Evaluates the trees of a spec's own variant."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attngen._families.attention.reference.problem import Problem
from attngen._families.attention.reference.sequences import Group
from attngen._families.attention.variant import Argument, BoundVariant, definition

_DTYPES = {"int": torch.int32, "float": torch.float32}


def _by_nonzero(operation: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda a, b: operation(a.long(), b.long().masked_fill(b == 0, 1)).int() * (b != 0)


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "subtract": torch.sub,
    "multiply": torch.mul,
    "divide": torch.div,
    "floor_divide": _by_nonzero(torch.floor_divide),
    "remainder": _by_nonzero(torch.remainder),
    "negate": torch.neg,
    "absolute": torch.abs,
    "minimum": torch.fmin,
    "maximum": torch.fmax,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "tanh": torch.tanh,
    "bit_and": torch.bitwise_and,
    "bit_or": torch.bitwise_or,
    "bit_xor": torch.bitwise_xor,
    "less": torch.lt,
    "less_equal": torch.le,
    "greater": torch.gt,
    "greater_equal": torch.ge,
    "equal": torch.eq,
    "not_equal": torch.ne,
    "logical_and": torch.logical_and,
    "logical_or": torch.logical_or,
    "logical_not": torch.logical_not,
    "where": torch.where,
}


def check_variant(problem: Problem) -> None:
    if problem.variant is None:
        return
    variant = problem.variant
    if problem.tree_mask is not None:
        raise ValueError("variant and tree_mask exclude each other, got both")
    if any(map(math.isnan, variant._floats)):
        raise ValueError("variant must have floats that are numbers, got NaN")
    for (name, type_, per, *_), array in _arrays(variant):
        if array.dtype != _DTYPES[type_] or array.device != problem.q.device:
            needed = f"{_DTYPES[type_]} on {problem.q.device}"
            raise ValueError(f"{name} must be {needed}, got {array.dtype} on {array.device}")
        shape = list(array.shape)
        if per == "key":
            if len(shape) != 2 or shape[0] not in (1, problem.batch):
                raise ValueError(f"{name} must have shape [{problem.batch} or 1, keys], got {shape}")
        elif shape != (needed_shape := array_shape(str(per), problem.q, problem.batch)):
            raise ValueError(f"{name} must have shape {needed_shape}, one value per {per}, got {shape}")


def _require_keys(name: str, array: Tensor, keys: int) -> None:
    if array.shape[1] < keys:
        raise ValueError(f"{name} must cover a sequence's {keys} keys, but covers {array.shape[1]}")


def array_shape(per: str, q: Tensor, batch: int) -> list[int]:
    return {"head": [q.shape[-2]], "request": [batch], "query": list(q.shape[:-2])}[per]


def apply_variant(problem: Problem, group: Group, scores: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Transforms and masks [sequences, heads, queries, keys]."""
    if problem.variant is None:
        return scores
    _, score, mask = definition(problem.variant._text)
    names = _names(problem, problem.variant, group, queries, keys)
    if score:
        wide = torch.promote_types(scores.dtype, torch.float32)
        changed = evaluate_tree(score, names | {"score": scores}, wide).to(scores.dtype)
        scores = changed.where(scores != -math.inf, scores)  # what a bias hides stays hidden
    # A mask is always worked out as a kernel does it, so that the same keys are visible at any precision.
    return scores.masked_fill(~evaluate_tree(mask, names, torch.float32), -math.inf) if mask else scores


def evaluate_tree(tree: list[Any], names: Mapping[str, Tensor], real: torch.dtype) -> Tensor:
    """Ints are int32, and floats are `real`."""
    operation, *operands = tree
    if operation == "name":
        value = names[operands[0]]
        return value.to(real if value.is_floating_point() else torch.int32)
    if operation in _DTYPES:
        return names["k_pos"].new_tensor(operands[0], dtype=real if operation == "float" else torch.int32)
    values = [evaluate_tree(operand, names, real) for operand in operands]
    return values[0].to(real) if operation == "to_float" else _OPERATIONS[operation](*values)


def _arrays(variant: BoundVariant) -> list[tuple[Argument, Tensor]]:
    declared = [argument for argument in definition(variant._text).arguments if argument.per]
    return list(zip(declared, variant._arrays, strict=True))


def _names(
    problem: Problem, variant: BoundVariant, group: Group, queries: Tensor, keys: Tensor
) -> dict[str, Tensor]:
    """Each name's values, which broadcast against the scores."""
    heads = torch.arange(problem.heads, device=keys.device)[:, None, None]
    requests = group.sequences[:, None, None, None]
    names = {
        "q_pos": group.kv_len - group.q_len + queries[:, None],
        "k_pos": keys,
        "head": heads,
        "request": requests,
        "q_len": keys.new_tensor(group.q_len),
        "kv_len": keys.new_tensor(group.kv_len),
    }
    for type_, values in (("int", variant._ints), ("float", variant._floats)):
        declared = [x for x in definition(variant._text).arguments if not x.per and x.type == type_]
        for argument, value in zip(declared, values, strict=True):
            names[argument.name] = keys.new_tensor(value, dtype=_DTYPES[type_])
    indices = {"head": heads, "request": requests, "query": group.rows[:, None, queries, None]}
    for argument, array in _arrays(variant):
        if argument.per == "key":
            _require_keys(argument.name, array, group.kv_len)
            names[argument.name] = array.expand(problem.batch, -1)[requests, keys]
        else:
            names[argument.name] = array.flatten()[indices[str(argument.per)]]
    return names
