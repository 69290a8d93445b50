"""The files that build/compile_kernel.cmake makes of each kernel, and what ptxas said of it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from attngen_families import cards
from attngen_families.errors import UserError
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.manifest import sha256

_COMPILER = re.compile(r"[0-9a-f]{16}")
_FILE = re.compile(r"(\w+_sm\d+_\w+-[0-9a-f]{16}\.cubin)(\.log|\.sha256|\.lock|\.\w{8}\.partial)?")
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
    main = main_entry(kernel, cubin).static_shared_bytes + kernel.tiles["shared_bytes"]
    return max(main, resources(cubin).static_shared_bytes)


def check_fit(kernel: Kernel, cubin: Path) -> None:
    if why := misfit(kernel, cubin):
        raise UserError(f"{kernel.name} {why}. Give it smaller tiles, or fewer blocks.")


def misfit(kernel: Kernel, cubin: Path) -> str:
    """Why a card has no room for as many blocks as the kernel counts on, if so."""
    if ignored := re.search(r"threads per SM for entry (\w+) is out of range", _log_of(cubin)):
        return f"has launch bounds for more threads than SM {kernel.sm} holds, in {ignored[1]}"
    main = main_entry(kernel, cubin)
    shared = main.static_shared_bytes + kernel.tiles["shared_bytes"]
    for sm, tiles in kernel.tiles_by_card.items():
        room = cards.resident_blocks(sm, tiles["threads"], shared, max(main.registers, 1))
        if room < tiles["blocks_per_sm"]:
            return (
                f"has blocks_per_sm {tiles['blocks_per_sm']}, and SM {sm} has room for {room}: each takes "
                f"{shared:,} bytes of shared memory, and {main.registers} registers for each of "
                f"{tiles['threads']} threads"
            )
    return ""


def main_entry(kernel: Kernel, cubin: Path) -> Resources:
    _, _, from_main = _log_of(cubin).partition(f"{_ENTRY_HEADING} '{kernel.name}'")
    return parse_report(from_main.partition(_ENTRY_HEADING)[0])


def _log_of(cubin: Path) -> str:
    return Path(f"{cubin}.log").read_text(encoding="utf-8", errors="replace")


def keep_only(folder: Path, in_use: Iterable[Path]) -> set[Path]:
    """Clears a build's own folder of all other cubins, and of damaged ones. Returns those that are left."""
    intact = set(filter(is_intact, in_use))
    for cubin, path in files_in(folder):
        if cubin not in intact or path.suffix == ".partial":
            path.unlink(missing_ok=True)
    return intact


def files_in(folder: Path) -> Iterator[tuple[Path, Path]]:
    """The files that builds have made in the subfolder of any compiler, each after its cubin's path."""
    for subfolder, subfolders, names in os.walk(folder):
        is_top = Path(subfolder) == folder
        subfolders[:] = filter(_COMPILER.fullmatch, subfolders) if is_top else ()
        for ours in () if is_top else filter(None, map(_FILE.fullmatch, names)):
            yield Path(subfolder, ours[1]), Path(subfolder, ours[0])


def is_intact(cubin: Path) -> bool:
    try:
        return (
            Path(f"{cubin}.sha256").read_bytes() == f"{sha256(cubin)} {sha256(Path(f'{cubin}.log'))}".encode()
        )
    except OSError:
        return False
