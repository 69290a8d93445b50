"""Checks the kernels of the backward pass against float64 autograd."""

import torch

from attngen._core.verifying.verdicts import Kernel
from attngen._families.attention.cases.backward import biases, merging, sampling

_CHECKS = {"backward": sampling.verify, "bias_gradients": biases.verify, "merge_gradients": merging.verify}
FAMILIES = tuple(_CHECKS)


def verify(kernel: Kernel, device: torch.device | str) -> None:
    _CHECKS[kernel["family"]](kernel, device)
