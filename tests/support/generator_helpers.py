"""Ways to run gen-kernels: in this process on the real families, or as a process on two toy ones."""

import ctypes
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner
from tests.support.paths import ROOT

from attngen_families import release
from attngen_generator.cli.main import main

TOY = Path(__file__).parent / "toy"
_FRAME = [
    "templates/device/macros.h",
    "templates/device/options.h",
    "templates/host/demands.h.j2",
    "templates/host/error.h",
    "templates/host/kernel.h",
    "templates/host/table/*",
    "templates/include/attngen/core.h",
    "build/*.*",
    "families/attngen_families/*.py",
    "families/attngen_families/__pycache__/*.pyc",
    "generator/attngen_generator/**/*.py",
    "generator/attngen_generator/**/*.pyc",
]


def gen_kernels(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def write_library(folder, **fields):
    """One that passes for built, though its binaries are empty."""
    (folder / "lib").mkdir(parents=True, exist_ok=True)
    (folder / "lib/empty.so").touch()
    binary = {"path": "lib/empty.so", "sha256": hashlib.sha256().hexdigest()}
    manifest = {"id": "0", "version": release.FORMAT, "interface": release.interface(), "generator": "0.0.1"}
    manifest |= {"sms": [90], "kernels": [], "library": binary, "binding": binary}
    (folder / "manifest.json").write_text(json.dumps(release.sealed(manifest | fields)))
    return folder


def compiled_count(result):
    """How many kernels a successful build said it would compile."""
    assert result.returncode == 0, result.stderr
    if "Nothing to compile" in result.stderr:
        return 0
    return int(re.search(r"Compiling (\d+) kernel", result.stderr)[1])


class ToyProject:
    """A copy of the generator and its frame, with toy families that compile in a moment."""

    def __init__(self, root):
        self.root, self.out, self.store = root, root / "out", root / "store"
        for path in (path for pattern in _FRAME for path in ROOT.glob(pattern)):
            copy = root / path.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, copy)  # with its time, so that the bytecode stays valid
        shutil.copytree(TOY / "templates", root / "templates", dirs_exist_ok=True)
        shutil.copytree(TOY / "families", root / "families/attngen_families/toys", dirs_exist_ok=True)
        (root / "specs").mkdir()
        self.set_spec("toy: {matrix: {dtype: bf16}}", "blank: {matrix: {}}")

    def set_spec(self, *sections):
        (self.root / "specs/default.yaml").write_text("\n".join(["version: 1", *sections]))

    def lend_interface(self, monkeypatch):
        """Lets this process open its libraries, whose binding is not the real one."""
        command = [sys.executable, "-c", "from attngen_families.release import interface; print(interface())"]
        own = subprocess.check_output(command, env=self.environment(), text=True).strip()
        monkeypatch.setattr(release, "interface", lambda: own)
        return self

    def environment(self):
        own = {
            "PYTHONPATH": f"{self.root}/generator:{self.root}/families",
            "ATTNGEN_CUBIN_STORE": str(self.store),
        }
        return os.environ | own | {"ATTNGEN_CUBIN_STORE_MB": ""}

    def start(self, *args, env=None, **options):
        environment = self.environment() | (env or {})
        command = [sys.executable, "-m", "attngen_generator", "--sm", "90", "--out", self.out, *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, env=environment, **pipes, **options)

    def build(self, *args, env=None):
        process = self.start(*args, env=env)
        stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def cubins(self):
        """Each stored cubin with its report's time, which shows what was really compiled."""
        return {path: Path(f"{path}.log").stat().st_mtime_ns for path in self.store.glob("*/*.cubin")}

    def library(self):
        library = ctypes.CDLL(str(self.out / manifest_of(self.out)["library"]["path"]))
        library.attngen_toy_kernel.restype = library.attngen_toy_cubin.restype = ctypes.c_void_p
        library.attngen_toy_name.argtypes = library.attngen_toy_cubin.argtypes = [ctypes.c_void_p]
        library.attngen_toy_name.restype = ctypes.c_char_p
        return library

    def dispatch(self, *, bf16=True, width=2, negate=False, sm=90):
        library = self.library()
        name = library.attngen_toy_name(library.attngen_toy_kernel(bf16, width, negate, sm))
        return name and name.decode()
