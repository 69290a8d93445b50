"""Finds the programs and headers that a build needs."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from attngen_families.cards import CARDS
from attngen_families.errors import UserError
from attngen_generator.paths import package_folders

# nvcc would read the first and last by itself, but behind the back of a compiler cache.
NVCC_FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "CUDAFLAGS", "NVCC_APPEND_FLAGS")

_GET_NVCC = (
    "Install a CUDA toolkit and name it with --nvcc or CUDA_HOME, or take NVIDIA's wheels: "
    "run `pip install '.[nvcc]'` in attngen's source folder."
)


@dataclass(frozen=True)
class Nvcc:
    path: Path
    banner: str
    release: tuple[int, int]


@dataclass(frozen=True)
class Tools:
    nvcc: Nvcc
    nvcc_flags: str
    preprocessor_banner: str | None  # of the host compiler whose headers nvcc reads
    cxx_banner: str
    cmake: Path
    ninja: Path
    tvm_ffi: Path

    @property
    def kernel_settings(self) -> str:
        """Changes whenever the same source could give another cubin."""
        return repr(
            (self.nvcc.banner, self.nvcc_flags, os.environ.get("NVCC_CCBIN"), self.preprocessor_banner)
        )

    @property
    def host_settings(self) -> str:
        """Changes whenever the same source could give other host code."""
        flags = [os.environ.get(name) for name in ("CXX", "CXXFLAGS", "LDFLAGS")]
        binding = (self.tvm_ffi / "include/tvm/ffi/c_api.h").read_text(encoding="utf-8")
        return repr((self.cxx_banner, flags, self.nvcc.banner, binding))


def find(nvcc: Path | None, sms: Iterable[int]) -> Tools:
    tvm_ffi = next(package_folders("tvm_ffi"), None)
    if tvm_ffi is None:
        raise UserError("apache-tvm-ffi is missing. Run `pip install apache-tvm-ffi`.")
    cxx = os.environ.get("CXX") or "c++"
    cxx_banner = _banner(*cxx.split())
    if cxx_banner is None:
        raise UserError(f"The C++ compiler '{cxx}' does not run. Install g++, or name another with CXX.")
    flags = " ".join(filter(None, map(os.environ.get, NVCC_FLAG_VARIABLES)))
    preprocessor = _banner(os.environ.get("NVCC_CCBIN") or "gcc")
    return Tools(
        find_nvcc(nvcc, sms), flags, preprocessor, cxx_banner, _program("cmake"), _program("ninja"), tvm_ffi
    )


def find_nvcc(given: Path | None, sms: Iterable[int]) -> Nvcc:
    """The one given, or else the first that is recent enough."""
    sm = max(sms, key=lambda sm: CARDS[sm].first_cuda)
    oldest = CARDS[sm].first_cuda
    if given:
        path = given / "bin/nvcc" if given.is_dir() else Path(shutil.which(given) or given)
        if not (nvcc := _probe(path)):
            raise UserError(
                f"--nvcc: {path} is not a working nvcc. Name the program, or its toolkit's folder."
            )
        found: Iterable[Nvcc] = [nvcc]
    else:
        found = filter(None, map(_probe, _usual_places()))
    too_old = None
    for nvcc in found:
        if nvcc.release >= oldest:
            return nvcc
        too_old = too_old or nvcc
    if too_old:
        has, needs = (".".join(map(str, release)) for release in (too_old.release, oldest))
        raise UserError(f"{too_old.path} is CUDA {has}, and SM{sm} needs {needs} or later. {_GET_NVCC}")
    raise UserError(f"There is no nvcc in CUDA_HOME, on PATH or among the Python packages. {_GET_NVCC}")


def _usual_places() -> Iterator[Path]:
    if home := os.environ.get("CUDA_HOME"):
        yield Path(home, "bin/nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in package_folders("nvidia"):
        yield from sorted(folder.glob("*/bin/nvcc"), reverse=True)


def _probe(path: Path) -> Nvcc | None:
    banner = _banner(str(path.absolute())) or ""
    release = re.search(r"release (\d+)\.(\d+)", banner)
    return Nvcc(path.absolute(), banner, (int(release[1]), int(release[2]))) if release else None


def _banner(*command: str) -> str | None:
    try:
        return subprocess.run([*command, "--version"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _program(name: str) -> Path:
    """Prefers the one installed with attngen, whose environment need not be activated."""
    inside_wheel = [str(folder / "data/bin") for folder in package_folders(name)]
    folders = [*inside_wheel, sysconfig.get_path("scripts"), *os.get_exec_path()]
    path = shutil.which(name, path=os.pathsep.join(folders))
    if path is None:
        raise UserError(f"{name} is missing. Run `pip install {name}`.")
    return Path(path)
