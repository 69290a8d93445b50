"""A process of `gen-kernels verify`. It checks each kernel that its standard input names, one a line.

Its argument is the torch device. Every reply is a line of JSON: first the card's `name`, `sm` and
`free_bytes`, or an `error`; then for each kernel its `fault` (null if none), and whether the process is still
`usable`. The line `time NAME` is answered with that kernel's `microseconds` and those of the portable one, by
back end.
"""

import json
import sys
from functools import partial

import torch

from attngen._core import library
from attngen._harness.gated import microseconds
from attngen._harness.kernels import verify_kernel
from attngen._harness.process import attempt, become_worker, open_card


def serve(device: torch.device) -> None:
    reply = become_worker()
    try:
        library.load()
        manifest = json.loads((library.folder() / "manifest.json").read_bytes())
        if device.type == "cuda":
            reply(open_card(device) | {"free_bytes": torch.cuda.mem_get_info(device)[0]})
        else:
            reply({"name": "CPU", "sm": manifest["sms"][0], "free_bytes": 0})
    except RuntimeError as error:
        reply({"error": str(error)})
        return
    kernels = {kernel["name"]: kernel for kernel in manifest["kernels"]}
    for line in sys.stdin:
        *command, name = line.split()
        if command == ["time"]:
            reply({"microseconds": microseconds(kernels[name], device)})
        else:
            reply(attempt(partial(verify_kernel, kernels[name], device), device))


if __name__ == "__main__":
    serve(torch.device(sys.argv[1]))
