"""Draws a token from each row of logits."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from attngen._core.old_operation import Operation
from attngen._families.generation.reference import sample as twin
from attngen._families.generation.reference.settings import (
    SMALLEST_FLOAT,
    Integers,
    Reals,
    fresh_seeds,
    number_or_rows,
)
from attngen._families.generation.reference.written import expect_written_apart

_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "seed", "offset")
_WRITES = ("out", "log_probs")


class _Arguments(NamedTuple):
    """In the order of templates/binding/sample.cpp. A tensor takes the place of the number before it."""

    logits: Tensor
    out: Tensor
    log_probs: Tensor | None
    temperature: float
    row_temperature: Tensor | None
    top_k: int
    row_top_k: Tensor | None
    top_p: float
    row_top_p: Tensor | None
    min_p: float
    row_min_p: Tensor | None
    seed: int
    row_seed: Tensor | None
    offset: int
    row_offset: Tensor | None


@overload
def sample(logits: Tensor, *, return_log_probs: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def sample(logits: Tensor, *, return_log_probs: Literal[True], **options: Any) -> tuple[Tensor, Tensor]: ...
def sample(  # type: ignore[misc]
    logits: Tensor,
    *,
    temperature: Reals = 1.0,
    top_k: Integers | None = None,
    top_p: Reals | None = None,
    min_p: Reals | None = None,
    seed: Integers | None = None,
    offset: Integers = 0,
    return_log_probs: bool = False,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Draws a token from each row of logits, after temperature, top-k, top-p and min-p, in that order.

    Each of those, `seed` and `offset` is a number, a list with one for each row, or a tensor on the logits'
    device with one value or `[rows]`: float32, but int32 for `top_k` and int64 for `seed` and `offset`.
    A row's token depends only on its own logits and options. Of equal logits, the lower token id ranks first.

    Args:
        logits: float32, float16 or bfloat16 `[rows, vocab]`, with a last stride of 1. Left unchanged.
        temperature: Divides the logits. 0 picks the best token.
        top_k: Keeps that many tokens. 0 keeps all.
        top_p: Of those, keeps the fewest best ones that hold this share of their probability.
        min_p: Keeps tokens that are at least this likely, relative to the best.
        seed: With `offset`, decides the random numbers: rows that share both share them. If None, each row
            gets a fresh seed from PyTorch's generator.
        offset: Counts a request's draws.
        return_log_probs: Also return each token's log-probability, after temperature and before any filter.
        out: Where to write the tokens.
        workspace: Scratch memory of `attngen.workspace_size` bytes.

    Returns:
        int32 `[rows]`, and float32 `[rows]` if asked. A row that holds a NaN or only -inf gives -1 and NaN.
        So does one with an option out of range in a GPU tensor, which is also reported as a bad value.

    Raises:
        ValueError: An argument is wrong. Nothing was written.
        NoKernelError: The library has no kernel for the call.
    """
    twin.expect_logits(logits)
    rows = logits.shape[0]
    if out is None:
        out = logits.new_empty(rows, dtype=torch.int32)
    log_probs = logits.new_empty(rows, dtype=torch.float32) if return_log_probs else None
    share, row_shares = number_or_rows("top_p", top_p, logits)
    values = (
        logits,
        out,
        log_probs,
        *number_or_rows("temperature", temperature, logits),
        *number_or_rows("top_k", top_k, logits),
        max(share, SMALLEST_FLOAT),  # to the library, 0 means off
        row_shares,
        *number_or_rows("min_p", min_p, logits),
        *number_or_rows("seed", fresh_seeds(logits) if seed is None else seed, logits),
        *number_or_rows("offset", offset, logits),
    )
    _SAMPLE.run(values, workspace)
    return out if log_probs is None else (out, log_probs)


def _on_cpu(arguments: _Arguments) -> None:
    expect_written_apart(
        {name.removeprefix("row_"): value for name, value in arguments._asdict().items()}, _WRITES
    )
    options = {}
    for name in _OPTIONS:
        rows = getattr(arguments, f"row_{name}")
        options[name] = getattr(arguments, name) if rows is None else rows
    _, log_probs = twin.sample(arguments.logits, **options, return_log_probs=True, out=arguments.out)
    if arguments.log_probs is not None:
        arguments.log_probs.copy_(log_probs)


_SAMPLE = Operation("sample", _Arguments, writes=_WRITES, on_cpu=_on_cpu)
