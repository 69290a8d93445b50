"""The store of compiled kernels that build/compile_kernel.cmake fills, and what ptxas said of each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from attngen_generator import _cards
from attngen_generator._errors import UserError
from attngen_generator._kernel import Kernel
from attngen_generator._manifest import sha256

_OURS = f"*/*-{'[0-9a-f]' * 16}.cubin"  # named after the digest of their sources
SPARE_CUBINS = 1_000  # kept beyond those in use, so that going back to an earlier spec compiles nothing
_COMPANIONS = (".log", ".sha256")
_ENTRY_HEADING = "Compiling entry function"


@dataclass(frozen=True)
class Resources:
    """The worst over a cubin's entry points."""

    registers: int
    static_shared_bytes: int
    spill_bytes: int
    stack_bytes: int
    serialized_wgmma: bool


def parse_report(log: str) -> Resources:
    def most(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Resources(
        registers=most(r"Used (\d+) registers"),
        static_shared_bytes=most(r"(\d+) bytes smem"),
        spill_bytes=most(r"(\d+) bytes spill (?:stores|loads)"),
        stack_bytes=most(r"(\d+) bytes (?:stack frame|cumulative stack size)"),
        serialized_wgmma=bool(re.search(r"wgmma.*serialized", log)),
    )


def resources(cubin: Path) -> Resources:
    return parse_report(_log_of(cubin))


def shared_bytes(kernel: Kernel, cubin: Path) -> int:
    """The most that a block of any entry point takes. The tiles give the dynamic part of the main one."""
    main = _main_entry(kernel, cubin).static_shared_bytes + kernel.tiles["shared_bytes"]
    return max(main, resources(cubin).static_shared_bytes)


def check_fit(kernel: Kernel, cubin: Path) -> None:
    if why := misfit(kernel, cubin):
        raise UserError(f"{kernel.name} {why}. Give it smaller tiles, or fewer blocks.")


def misfit(kernel: Kernel, cubin: Path) -> str:
    """Why a card has no room for as many blocks as the kernel counts on, if so."""
    if ignored := re.search(r"threads per SM for entry (\w+) is out of range", _log_of(cubin)):
        return f"has launch bounds for more threads than SM {kernel.sm} holds, in {ignored[1]}"
    main = _main_entry(kernel, cubin)
    shared = main.static_shared_bytes + kernel.tiles["shared_bytes"]
    for sm, tiles in kernel.tiles_by_card.items():
        room = _cards.resident_blocks(sm, tiles["threads"], shared, max(main.registers, 1))
        if room < tiles["blocks_per_sm"]:
            return (
                f"has blocks_per_sm {tiles['blocks_per_sm']}, and SM {sm} has room for {room}: each takes "
                f"{shared:,} bytes of shared memory, and {main.registers} registers for each of "
                f"{tiles['threads']} threads"
            )
    return ""


def _main_entry(kernel: Kernel, cubin: Path) -> Resources:
    _, _, from_main = _log_of(cubin).partition(f"{_ENTRY_HEADING} '{kernel.name}'")
    return parse_report(from_main.partition(_ENTRY_HEADING)[0])


def _log_of(cubin: Path) -> str:
    return Path(f"{cubin}.log").read_text(encoding="utf-8", errors="replace")


def discard_damaged(cubins: Iterable[Path]) -> None:
    for cubin in cubins:
        if not _is_intact(cubin):
            _discard(cubin)


def prune(store: Path, in_use: set[Path]) -> None:
    spare = sorted(set(store.glob(_OURS)) - in_use, key=lambda cubin: -cubin.stat().st_mtime)
    for cubin in spare[SPARE_CUBINS:]:
        _discard(cubin)
    for partial in store.glob(f"{_OURS}.????????.partial"):
        partial.unlink(missing_ok=True)


def _is_intact(cubin: Path) -> bool:
    try:
        return (
            Path(f"{cubin}.sha256").read_bytes() == f"{sha256(cubin)} {sha256(Path(f'{cubin}.log'))}".encode()
        )
    except OSError:
        return False


def _discard(cubin: Path) -> None:
    for suffix in ("", *_COMPANIONS):
        Path(f"{cubin}{suffix}").unlink(missing_ok=True)
