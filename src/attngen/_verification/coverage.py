"""Runs one kernel of a manifest on cases that reach all it serves."""

from collections.abc import Iterator

import torch

from attngen._errors import NoKernelError

from . import append_kv, merge, move_kv
from .calls import Call
from .case import PAGED
from .comparison import Mismatch, verify
from .sampling import Kernel, Sampler, page_sizes

FAMILIES = ("prefill", "decode")
OTHER_FAMILIES = {"append_kv": append_kv.verify, "merge": merge.verify, "move_kv": move_kv.verify}

_FEWEST_CASES = 12
_BLEND_ATTEMPTS = 3
_MOST_SHOWN = 2


def verify_kernel(kernel: Kernel, device: torch.device | str) -> None:
    """Raises Mismatch unless the kernel, a manifest entry, is chosen for its cases and gets them right."""
    checks = OTHER_FAMILIES | dict.fromkeys(FAMILIES, _verify_attention)
    if kernel["family"] not in checks:
        raise Mismatch(f"This attngen has no check for the family {kernel['family']}. Upgrade attngen.")
    checks[kernel["family"]](kernel, device)


def _verify_attention(kernel: Kernel, device: torch.device | str) -> None:
    faults, verdicts = [], ""
    for call in calls_for(kernel, device):
        chosen = _chosen(call, kernel)
        try:
            if kernel["name"] not in chosen:
                raise Mismatch(f"{call.case}\n  is given to {', '.join(chosen)}")
            verify(call)
        except Mismatch as fault:
            faults.append(str(fault))
            verdicts += "F"
        except Exception as error:  # the device may be unusable from here on
            faults.insert(
                0, f"{call.case}\n  {type(error).__name__}: {error}\n  kernels: {', '.join(chosen)}"
            )
            verdicts += "E"
            break
        else:
            verdicts += "."
    if faults:
        raise Mismatch("\n".join([f"{kernel['name']} fails cases {verdicts}", *faults[:_MOST_SHOWN]]))


def calls_for(kernel: Kernel, device: torch.device | str) -> Iterator[Call]:
    """The manifest's examples, which hold every value of every axis, blends of them, and each page size."""
    sampler, examples = Sampler(kernel), kernel["examples"]
    unseen_pages = {size: example for example in examples for size in page_sizes(example)}
    for index in range(max(_FEWEST_CASES, len(examples))):
        blends = () if index < len(examples) else (sampler.blend() for _ in range(_BLEND_ATTEMPTS))
        calls = (Call(sampler.case(blend, index), device) for blend in blends)
        call = next((call for call in calls if _reaches(call, kernel)), None)
        call = call or Call(sampler.case(examples[index % len(examples)], index), device)
        if call.case.layout == PAGED:
            unseen_pages.pop(call.case.page_size, None)
        yield call
    for size, example in unseen_pages.items():
        yield Call(sampler.case(example, 1).but(page_size=size), device)


def _reaches(call: Call, kernel: Kernel) -> bool:
    """A blend may belong to another kernel, or to none."""
    try:
        return kernel["name"] in _chosen(call, kernel)
    except NoKernelError:
        return False


def _chosen(call: Call, kernel: Kernel) -> list[str]:
    return call.explain(sm=None if call.device.type == "cuda" else kernel["sm"])
