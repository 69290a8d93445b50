"""Draws a token from each row of logits."""

from typing import Any, Literal, overload

from torch import Tensor

from attngen._core.operation import Operator
from attngen._families.generation.reference.sample import arguments_of, draw
from attngen._families.generation.reference.settings import Integers, Reals
from attngen_families.generation.sample import Sample

_SAMPLE = Operator(Sample, on_cpu=draw)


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
    # Spelled out, since `implemented_by` would add a sixth to the host time of so short a call.
    options = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "offset": offset,
    }
    given = arguments_of(logits, out, return_log_probs, options)
    _SAMPLE.run(given, workspace, None, ("out", "log_probs") if out is None else ("log_probs",))
    return (given["out"], given["log_probs"]) if return_log_probs else given["out"]
