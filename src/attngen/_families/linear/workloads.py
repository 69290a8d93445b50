"""The calls that the kernels of linear attention are timed on."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch

from attngen._core.verifying.verdicts import Kernel
from attngen._core.verifying.workloads import Kind, Workload, Workloads
from attngen._families.linear.mixers import delta_rule, mamba2

# Requests' lengths, and the heads.
_PROMPTS = {
    "short": ([97, 311, 742, 1290] * 3, 32),
    "long": ([9001], 32),
    "many_heads": ([3900, 2100], 64),
    "few_heads": ([15_000], 8),
}
# The mixer, its heads, the requests, the tokens of each, and whether they come with offsets.
_STEPS = {
    "one": ("gdn", 32, 1, 1, False),
    "decode": ("gdn", 32, 96, 1, False),
    "ragged": ("kda", 32, 48, 1, True),
    "mamba2": ("mamba2", 64, 96, 1, False),
    "drafts": ("gdn", 32, 24, 4, False),
}


def workloads(kernel: Kernel, kinds: list[Kind], device: torch.device) -> Workloads:
    indices = partial(torch.tensor, dtype=torch.int32, device=device)
    if kernel["family"] == "linear":
        variant = {axis: values[0] for axis, values in kinds[0].items()}
        for name, (lengths, heads) in _PROMPTS.items():
            options = {"cu_seqlens": indices([0, *accumulate(lengths)]), "backend": kernel["backend"]}
            yield name, _workload(variant, (sum(lengths),), heads, len(lengths), device, options)
        return
    for name, (mixer, heads, requests, tokens, is_ragged) in _STEPS.items():
        slots = torch.randperm(requests * tokens, dtype=torch.int32, device=device)
        options = {"slots": slots}
        if tokens > 1:
            options = {"draft_slots": slots.view(requests, tokens), "accepted": indices([2] * requests)}
        if is_ragged:
            options["cu_seqlens"] = indices(range(requests + 1))
        variant = {"dtype": "bf16", "mixer": mixer, "key_dim": 128}
        rows = (requests,) if is_ragged else (requests, tokens)
        yield name, _workload(variant, rows, heads, len(slots), device, options)


def _workload(
    variant: dict[str, Any],
    rows: tuple[int, ...],
    heads: int,
    slots: int,
    device: torch.device,
    options: dict[str, Any],
) -> Workload:
    mixer, key_dim = variant["mixer"], variant["key_dim"]
    normal = partial(
        torch.randn, dtype=torch.float16 if variant["dtype"] == "fp16" else torch.bfloat16, device=device
    )
    key_heads, value_dim = {"gdn": (heads // 2, 128), "kda": (heads, 128), "mamba2": (heads // 8, 64)}[mixer]
    q, k, v = *normal(2, *rows, key_heads, key_dim), normal(*rows, heads, value_dim)
    gates = (heads, key_dim) if mixer == "kda" else (heads,)
    gate, bias = normal(*rows, *gates), torch.randn(gates, device=device) - 4
    rates = torch.logspace(-3, 0.3, heads, device=device)  # some heads forget next to nothing
    state = 0.1 * torch.randn(slots, heads, value_dim, key_dim, device=device)
    if mixer == "mamba2":
        return Workload(partial(mamba2, v, gate, -rates, k, q, None, bias, state=state, **options), state)
    beta = normal(*rows, heads)
    return Workload(
        partial(delta_rule, q, k, v, gate, beta, rates.log(), bias, state=state, **options), state
    )
