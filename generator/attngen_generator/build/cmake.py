"""Runs CMake and Ninja in a build folder that is trusted only while it is as they left it."""

import ctypes
import errno
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from attngen_families.errors import UserError
from attngen_generator import paths
from attngen_generator.build import output
from attngen_generator.build.tools import Tools
from attngen_generator.console import console, progress
from attngen_generator.files import remove, write_atomically
from attngen_generator.render.sources import digest

_PR_SET_PDEATHSIG = 1
_STEP = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_STATE_FILES = ("CMakeCache.txt", "build.ninja", "cmake_install.cmake", ".ninja_deps", ".ninja_log")


def build(
    tools: Tools,
    sources: Path,
    folder: Path,
    options: Mapping[str, object],
    jobs: int,
    environment: dict[str, str],
) -> None:
    launchers = [f"CMAKE_{language}_COMPILER_LAUNCHER" for language in ("CXX", "CUDA")]
    definitions = {
        "CMAKE_MAKE_PROGRAM": tools.ninja,
        "ATTNGEN_NVCC": tools.nvcc.path,
        "ATTNGEN_NVCC_FLAGS": tools.nvcc_flags,
        "ATTNGEN_TVM_FFI_DIR": tools.tvm_ffi,
        **{name: os.environ.get(name, "") for name in launchers},
        **options,
    }
    configure: list[str | Path] = [tools.cmake, "-S", sources, "-B", folder, "-G", "Ninja"]
    configure += (f"-D{name}={value}" for name, value in definitions.items())
    # ccache then sees the same paths in every output folder, and compiles the host code once for all.
    environment = {"CCACHE_BASEDIR": str(folder.parent), **environment}
    log: list[str] = []
    with _sealed(folder, repr((tools.host_settings, sources, tools.cmake))):
        if not _run(configure, folder, environment, log.append):
            _refuse_if_disk_is_full(folder, log)
            raise UserError("CMake could not set up the build:\n" + "\n".join(log))
        for earlier in folder.glob("lib/*"):
            if output.is_binary(f"lib/{earlier.name}"):
                earlier.unlink()
        with progress() as show_step:

            def show(line: str) -> None:
                if step := _STEP.match(line):
                    show_step(int(step[1]), int(step[2]), step[3].rpartition(".dir/")[2])
                elif line and not line.startswith(("ninja: ", "cd ")):
                    log.append(line)
                    console.print(
                        line.replace(f"{sources}/generated", "generated").replace(
                            str(sources), str(paths.TEMPLATES)
                        )
                    )

            succeeded = _run([tools.ninja, "-j", str(jobs)], folder, environment, show)
    if not succeeded:
        _refuse_if_disk_is_full(folder, log)
        raise UserError(
            f"The build failed, as shown above, and changed no library. Its sources are in {sources}."
        )


def _refuse_if_disk_is_full(folder: Path, log: list[str]) -> None:
    """The compilers clean up after themselves, so by now there may be room again."""
    for cause in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)):
        if any(cause in line for line in log):
            raise UserError(f"{cause}, in {folder} or the temporary folder. Make room, and build again.")


@contextmanager
def _sealed(folder: Path, settings: str) -> Iterator[None]:
    """Starts afresh after a kill, damage or a change of compiler. The cubins lie elsewhere, and survive."""
    seal = folder.with_suffix(".seal")
    if not seal.exists() or seal.read_bytes() != _fingerprint(folder, settings):
        shutil.rmtree(folder / "CMakeFiles", ignore_errors=True)
        remove(folder, _STATE_FILES)
    seal.unlink(missing_ok=True)
    folder.mkdir(exist_ok=True)
    yield
    write_atomically(seal, _fingerprint(folder, settings))


def _fingerprint(folder: Path, settings: str) -> bytes:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return digest(settings, *(digest(os.fsencode(path), path.read_bytes()) for path in files)).encode()


def _run(
    command: Sequence[str | Path], folder: Path, environment: dict[str, str], on_line: Callable[[str], None]
) -> bool:
    prctl = ctypes.CDLL(None).prctl
    with subprocess.Popen(
        command,
        cwd=folder,
        env=environment | {"NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        # If we are killed, our lock is gone: the child must not go on writing under the next build.
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
    ) as process:
        try:
            for line in process.stdout or ():
                on_line(line.rstrip())
        except BaseException:
            process.terminate()
            raise
    return process.returncode == 0
