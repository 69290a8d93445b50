"""The wheel tag that a library deserves, from what its binaries ask of the system."""

import io
import re
from collections.abc import Iterable

from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerNeedSection

_MACHINES = {"EM_X86_64": "x86_64", "EM_AARCH64": "aarch64"}
_OLDEST_GLIBC = 17  # 2.17, of the first manylinux that CUDA 12 runs on

# What every manylinux system has, and what the wheel or its dependency brings.
_PROVIDED = re.compile(
    r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux.*|libattngen.*|libtvm_ffi)\.so.*"
)
_ANCIENT_LIBGCC = re.compile(r"GCC_[34]\.[\d.]+")
_GLIBC = re.compile(r"GLIBC_2\.(\d+)(?:\.\d+)?")


def tag(binaries: Iterable[bytes]) -> tuple[str, list[str]]:
    """The platform tag, and the needs that keep it from being a manylinux one."""
    files = [ELFFile(io.BytesIO(binary)) for binary in binaries]
    (machine,) = {_MACHINES[file["e_machine"]] for file in files}
    return tag_for(machine, {need for file in files for need in _needs(file)})


def tag_for(machine: str, needs: set[str]) -> tuple[str, list[str]]:
    """`needs` are names of shared objects and of symbol versions."""
    ordinary = (_PROVIDED, _ANCIENT_LIBGCC, _GLIBC)
    if unusual := sorted(need for need in needs if not any(kind.fullmatch(need) for kind in ordinary)):
        return f"linux_{machine}", unusual
    minors = [int(match[1]) for match in map(_GLIBC.fullmatch, needs) if match]
    return f"manylinux_2_{max([_OLDEST_GLIBC, *minors])}_{machine}", []


def _needs(file: ELFFile) -> Iterable[str]:
    for section in file.iter_sections():
        if isinstance(section, DynamicSection):
            yield from (vars(entry)["needed"] for entry in section.iter_tags("DT_NEEDED"))
        elif isinstance(section, GNUVerNeedSection):
            yield from (version.name for _, versions in section.iter_versions() for version in versions)
