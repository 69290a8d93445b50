"""A child process that runs kernels on the card, and is replaced whenever one of them hangs or breaks it.

It describes its card, and then answers each line with a line of JSON. It is not trusted to answer at all.
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from importlib.util import find_spec

from attngen_families.errors import UserError
from attngen_families.release import Json

_SECONDS_TO_START = 300  # importing torch from a slow disk takes minutes
_SECONDS_TO_DIE = 10  # a process may be stuck in the driver for good
_LONGEST_REPLY = 1 << 24
_LAST_WORDS_BYTES = 2000


class CannotStart(UserError):
    pass


def harness_command(module: str, device: str, without_torch: str) -> list[str]:
    if not find_spec("torch"):
        raise UserError(without_torch)
    return [sys.executable, "-m", f"attngen._harness.{module}", device]


class Worker(AsyncExitStack):
    def __init__(self, command: Sequence[str], seconds: float, env: Mapping[str, str] = os.environ) -> None:
        super().__init__()
        self._command, self._seconds, self._env = command, seconds, env
        self._process: Process | None = None
        self.card: Json = {}

    async def start(self) -> Process:
        if self._process is None:
            self._log = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            process = await asyncio.create_subprocess_exec(
                *self._command, env=self._env, stdin=PIPE, stdout=PIPE, stderr=self._log, limit=_LONGEST_REPLY
            )
            # Twice, as another task's error may cancel the first, and the pipes must close before the loop.
            self.push_async_callback(_end, process)
            self.push_async_callback(_end, process)
            self.card = await self._reply(process, _SECONDS_TO_START)
            if "lost" in self.card:
                raise CannotStart(f"A worker could not start. {self.card['fault']}")
            if "error" in self.card:
                raise CannotStart(self.card["error"])
            self._process = process
        return self._process

    async def ask(self, line: str) -> Json:
        """With no reply, `lost` is "hung" or "crashed", and `fault` says what became of the process."""
        process = await self.start()
        assert process.stdin
        process.stdin.write(f"{line}\n".encode())
        reply = await self._reply(process, self._seconds)
        if "lost" in reply or not reply.get("usable", True):
            self._process = None
            await self.aclose()
        return reply

    async def _reply(self, process: Process, seconds: float) -> Json:
        try:
            return await asyncio.wait_for(self._read(process), seconds)
        except asyncio.TimeoutError:
            return {"lost": "hung", "fault": f"No answer came in {seconds:g} seconds."}

    async def _read(self, process: Process) -> Json:
        assert process.stdout
        async for line in process.stdout:
            with suppress(ValueError):  # an import may have printed something
                if isinstance(message := json.loads(line), dict):
                    return message
        status = await process.wait()
        ending = f"with status {status}" if status >= 0 else f"by a signal: {signal.strsignal(-status)}"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        last_words = self._log.read().decode(errors="replace")
        return {"lost": "crashed", "fault": f"The process ended {ending}.\n{last_words}".strip()}


async def _end(process: Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(process.wait(), _SECONDS_TO_DIE)
