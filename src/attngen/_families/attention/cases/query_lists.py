"""Checks the kernels that attend prompts with a list of key blocks for each query."""

from typing import Any

import torch

from attngen._core.verifying.verdicts import Kernel, check_all
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.coverage import described

_PROMPTS = Case(
    ((150, 700), (1, 300), (0, 40), (130, 130), (9, 0), (70, 20)), layout=PAGED, key_lists="query"
)
_CHANGES: tuple[dict[str, Any], ...] = (
    {"key_block_size": 128, "heads": 32, "ragged_q": True, "return_softmax": "lse"},
    {"key_block_size": 64, "heads": 6, "padded": True, "sinks": True, "return_softmax": "stats"},
    {"key_block_size": 96, "dim": 64, "window": (200, 0), "page_size": 3, "cache_scales": "sequence"},
    {"key_block_size": 48, "causal": False, "softcap": 2.5, "lists_by_head": False, "token_sinks": True},
    {"key_block_size": 64, "chunk_size": 100, "dim_v": 96, "out_dtype": "nvfp4", "strided": True},
    {"key_block_size": 128, "heads": 40, "kv_heads": 1, "ragged_q": True, "padded": True, "bounded": False},
)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    (example,) = kernel["examples"]
    prompts = _PROMPTS.but(dtype=example["dtype"], kv_dtype=example["kv_dtype"], backend=kernel["backend"])
    calls = (Call(prompts.but(seed=seed, **changes), device) for seed, changes in enumerate(_CHANGES))
    check_all(kernel["name"], (described(call, kernel) for call in calls))
