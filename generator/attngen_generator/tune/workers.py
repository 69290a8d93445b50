"""A process that runs candidates on the card, and is replaced whenever one of them hangs or breaks it."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from importlib.util import find_spec

from attngen_families.errors import UserError
from attngen_generator.deploy.worker import Hung, Lost, Worker, started
from attngen_generator.plan.manifest import Json

_SECONDS_TO_START = 300  # importing torch from a slow disk takes minutes


class CannotStart(UserError):
    pass


def command(device: str) -> list[str]:
    if not find_spec("torch"):
        raise UserError("Timing needs PyTorch, which is not installed. Install torch, or give --build-only.")
    return [sys.executable, "-m", "attngen._harness.tune_worker", device]


class Runner(AsyncExitStack):
    def __init__(self, command: Sequence[str], seconds: float) -> None:
        super().__init__()
        self._command, self._seconds = command, seconds
        self._worker: Worker | None = None
        self.card: Json = {}  # its name and sm

    async def start(self) -> Worker:
        if self._worker is None:
            worker = await self.enter_async_context(started(self._command, os.environ))
            try:
                self.card = await worker.reply(_SECONDS_TO_START)
            except Lost as loss:
                raise CannotStart(f"A worker could not start. {loss}") from None
            if "error" in self.card:
                raise CannotStart(self.card["error"])
            self._worker = worker
        return self._worker

    async def ask(self, **request: object) -> Json:
        """The reply's `fault` is None if all went well."""
        worker = await self.start()
        try:
            reply = await worker.ask(json.dumps(request), self._seconds)
        except Lost as loss:
            ending = "hangs" if isinstance(loss, Hung) else "crashes"
            reply = {"fault": f"{ending}: {loss}", "usable": False}
        if not reply["usable"]:
            self._worker = None
            await self.aclose()
        return reply
