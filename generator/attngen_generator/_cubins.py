"""The store of compiled kernels that build/compile_kernel.cmake fills, and what ptxas said of each."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from attngen_generator._manifest import sha256

SPARE_CUBINS = 1_000  # kept beyond those in use, so that going back to an earlier spec compiles nothing
_COMPANIONS = (".log", ".sha256")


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
    return parse_report(Path(f"{cubin}.log").read_text(encoding="utf-8", errors="replace"))


def discard_damaged(cubins: Iterable[Path]) -> None:
    for cubin in cubins:
        if not _is_intact(cubin):
            _discard(cubin)


def prune(store: Path, in_use: set[Path]) -> None:
    spare = sorted(set(store.glob("*/*.cubin")) - in_use, key=lambda cubin: -cubin.stat().st_mtime)
    for cubin in spare[SPARE_CUBINS:]:
        _discard(cubin)
    for partial in store.glob("*/*.partial"):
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
