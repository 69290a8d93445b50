"""Checks the planner and its kernels, through whichever prefill and decode kernels the library has."""

import json
from collections.abc import Iterator
from functools import partial

import torch

from attngen._core import library
from attngen._core.errors import NoKernelError
from attngen._core.verifying.verdicts import Kernel, check_all
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import PAGED, Case
from attngen._families.attention.cases.comparison import verify as verify_call

_MIXED = Case(
    ((1, 700), (40, 2500), (2, 33), (0, 5), (130, 130), (1, 1)),
    layout=PAGED,
    ragged_q=True,
    return_softmax="lse",
)
_STAGED = _MIXED.but(
    lengths=((1, 90), (256, 400), (20, 300)), heads=32, kv_heads=1, spare_pages=4000, cache_scales="head"
)
_SHARED = _MIXED.but(
    lengths=((1, 8300), (2, 8200), (1, 50)), repeat=5, kv_heads=8, shared_keys=(8192, 8192, 0)
)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    calls = (Call(case, device) for case in _cases(kernel["sm"]))
    checks = ((repr(call.case), partial(verify_call, call)) for call in calls if _is_planned(call, kernel))
    check_all(kernel["name"], checks)


def _cases(sm: int) -> Iterator[Case]:
    """For each format of queries and cache that the library serves, in its smallest head size."""
    manifest = json.loads((library.folder() / "manifest.json").read_bytes())
    sizes: dict[tuple[str, str], tuple[int, int]] = {}
    for kernel in manifest["kernels"]:
        for example in kernel["examples"] if (kernel["family"], kernel["sm"]) == ("prefill", sm) else ():
            if example["layout"] == PAGED:
                formats = example["dtype"], example["kv_dtype"]
                size = example["head_dim"]["qk"], example["head_dim"]["v"]
                sizes[formats] = min(size, sizes.get(formats, size))
    for index, ((dtype, kv_dtype), (dim, dim_v)) in enumerate(sizes.items()):
        for case in (_MIXED, _STAGED, _SHARED) if index == 0 else (_STAGED,):
            yield case.but(dtype=dtype, kv_dtype=kv_dtype, dim=dim, dim_v=dim_v)


def _is_planned(call: Call, kernel: Kernel) -> bool:
    try:
        return kernel["name"] in call.explain(sm=None if call.device.type == "cuda" else kernel["sm"])
    except NoKernelError:
        return False
