"""Finds and runs the check of a kernel."""

from importlib import import_module

import torch

from attngen._core.verifying.verdicts import Kernel, Mismatch
from attngen._families.attention.cases import backward
from attngen._families.attention.cases.coverage import FAMILIES
from attngen._harness.gated import on_trial
from attngen_families.registry import families


def verify_kernel(kernel: Kernel, device: torch.device | str) -> None:
    """Raises Mismatch unless the kernel, a manifest entry, is chosen for its cases and gets them right."""
    name = kernel["family"]
    if name not in families():
        raise Mismatch(f"This attngen has no check for the family {name}. Upgrade attngen.")
    module = "coverage" if name in FAMILIES else "backward" if name in backward.FAMILIES else name
    cases = import_module(f"attngen._families.{families()[name].folder}.cases.{module}")
    with on_trial(kernel):
        cases.verify(kernel, device)
