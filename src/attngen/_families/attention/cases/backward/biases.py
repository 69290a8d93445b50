"""Checks the gradients of slopes and biases, in those calls that the library's backward kernels serve."""

from collections.abc import Iterator

import torch

from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.attention.cases.backward.calls import BackwardCall
from attngen._families.attention.cases.backward.sampling import Sampler, check_calls, reaches

_TILE = 64
_CASES = 18
_SUMMED = ("bias", "distance_bias", "alibi")
_OTHERS = ("softcapping", "dropout", "key_ranges", "custom_mask", *_SUMMED)
_SIZES = ((64, 64), (40, 40), (128, 128), (56, 24), (192, 128))


def calls_for(kernel: Kernel, device: torch.device | str) -> Iterator[BackwardCall]:
    sampler, served = Sampler(kernel["name"], _TILE, _TILE), 0
    for index in range(_CASES):
        alone = {"dtype": kernel["examples"][0]["dtype"], _SUMMED[index // 2 % len(_SUMMED)]: True}
        blend = {flag: sampler.random.random() < 0.3 for flag in _OTHERS} | alone
        for variant, (qk, v) in (
            (blend, _SIZES[index % len(_SIZES)]),
            (blend, _SIZES[0]),
            (alone, _SIZES[0]),
        ):
            case = sampler.case(variant | {"head_dim": {"qk": qk, "v": v}}, index)
            if reaches(call := BackwardCall(case, device, ["alibi_slopes", "bias", "distance_bias"]), kernel):
                served += 1
                yield call
                break
    if not served:
        raise Mismatch(f"{kernel['name']} needs a backward kernel of its dtype with alibi or a bias")


def verify(kernel: Kernel, device: torch.device | str) -> None:
    check_calls(kernel, calls_for(kernel, device))
