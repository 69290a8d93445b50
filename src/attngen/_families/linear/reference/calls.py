"""From the public arguments of the mixers to the declared ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._families.linear.reference.requests import with_batch_options


def delta_rule_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    options: dict[str, Any],
) -> Arguments:
    given = {"q": q, "k": k, "v": v, "gate": gate, "beta": beta, "a_log": a_log, "dt_bias": dt_bias}
    return as_declared(given | options, require_tensor("v", v))


def mamba2_call(
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor | None,
    dt_bias: Tensor | None,
    options: dict[str, Any],
) -> Arguments:
    given: Arguments = {"x": x, "dt": dt, "a": a, "b": b, "c": c, "d": d, "dt_bias": dt_bias} | options
    return as_declared(given, require_tensor("x", x))


def as_declared(given: Arguments, values: Tensor) -> Arguments:
    if (limit := given.pop("dt_limit", None)) is not None:
        if not isinstance(limit, Sequence) or len(limit) != 2 or None in limit:
            raise TypeError(f"dt_limit must be two numbers, got {limit!r}")
        given |= {"clamps_dt": True, "dt_least": limit[0], "dt_most": limit[1]}
    if (replay := given.pop("replay", None)) is not None:
        if not isinstance(replay, tuple) or len(replay) != 2:
            raise TypeError(f"replay must be an attngen.linear.Replay, got {type(replay).__name__}")
        given["replay_log"], given["replay_counts"] = replay
    if (out := given.get("out")) is None:
        given["out"] = torch.empty_like(values, memory_format=torch.contiguous_format)
    return with_batch_options(given, out)
