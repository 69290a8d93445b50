"""A child process that answers each line with a line of JSON, and that is not trusted to answer at all."""

import asyncio
import json
import os
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO

from attngen_generator.plan.manifest import Json

_SECONDS_TO_DIE = 10  # a process may be stuck in the driver for good
_LONGEST_REPLY = 1 << 24
_LAST_WORDS_BYTES = 2000


class Lost(Exception):
    """The worker gave no answer. The message says what became of it."""


class Hung(Lost):
    pass


class Worker:
    def __init__(self, process: asyncio.subprocess.Process, log: IO[bytes]) -> None:
        self._process, self._log = process, log

    async def ask(self, line: str, seconds: float) -> Json:
        assert self._process.stdin
        self._process.stdin.write(f"{line}\n".encode())
        return await self.reply(seconds)

    async def reply(self, seconds: float) -> Json:
        try:
            return await asyncio.wait_for(self._read(), seconds)
        except asyncio.TimeoutError:
            raise Hung(f"No answer came in {seconds:g} seconds.") from None

    async def _read(self) -> Json:
        assert self._process.stdout
        while line := await self._process.stdout.readline():
            with suppress(ValueError):  # an import may have printed something
                if isinstance(message := json.loads(line), dict):
                    return message
        status = await self._process.wait()
        ending = f"with status {status}" if status >= 0 else f"by a signal: {signal.strsignal(-status)}"
        raise Lost(f"The process ended {ending}.\n{self._last_words()}".strip())

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        return self._log.read().decode(errors="replace")


@asynccontextmanager
async def started(command: Sequence[str], environment: Mapping[str, str]) -> AsyncIterator[Worker]:
    with tempfile.TemporaryFile() as log:
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *command, env=environment, stdin=pipe, stdout=pipe, stderr=log, limit=_LONGEST_REPLY
        )
        try:
            yield Worker(process, log)
        finally:
            try:
                await _end(process)
            except asyncio.CancelledError:  # by another task's error; the pipes must close before the loop
                await _end(process)
                raise


async def _end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(process.wait(), _SECONDS_TO_DIE)
