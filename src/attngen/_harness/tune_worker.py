"""A process of `gen-kernels tune`. It replies as that of `gen-kernels verify` does.

Each line of its input is JSON, with a `job`, a `kernel` and the folder of a `library`. The job "check"
verifies the kernel. "prepare" runs the library's kernel on workloads like `calls`. "time" then sets that of
another library against it for so many `turns`, and its reply has the `times`.
"""

import json
import sys
from functools import partial
from typing import Any

import torch

from attngen._harness import libraries
from attngen._harness.kernels import verify_kernel
from attngen._harness.process import Reply, attempt, become_worker, open_card
from attngen._harness.timing import Contest


class _Jobs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._contest: Contest | None = None

    def do(self, request: dict[str, Any]) -> Reply | None:
        name, library = request["kernel"], request["library"]
        if request["job"] == "time":
            assert self._contest and self._contest.name == name
            return {"times": self._contest.against(library, request["turns"])}
        if request["job"] == "check":
            verify_kernel(libraries.use(library, name), self._device)
        else:
            self._contest = None  # which frees its memory for the next
            torch.cuda.empty_cache()  # graphs' pools go back to the card only so
            self._contest = Contest(name, library, request["calls"], self._device)
        return None


def serve(device: torch.device) -> None:
    reply = become_worker()
    try:
        reply(open_card(device))
    except RuntimeError as error:
        reply({"error": str(error)})
        return
    jobs = _Jobs(device)
    for line in sys.stdin:
        reply(attempt(partial(jobs.do, json.loads(line)), device))


if __name__ == "__main__":
    serve(torch.device(sys.argv[1]))
