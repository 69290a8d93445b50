"""Compiles the kernels' index arithmetic for the CPU, where it is tested without a GPU."""

import ctypes
import subprocess

from tests.support.paths import ROOT

from attngen_generator.render.interface import c_interface


def load_probe(source, tmp_path_factory, *flags):
    """`source` is a C++ file below tests/, which may include any header of templates/."""
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    for name, header in c_interface().items():
        (path.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (path.parent / name).write_bytes(header)
    flags += f"-I{path.parent / 'include'}", f"-I{ROOT / 'templates/include'}"
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", f"-I{ROOT / 'templates'}", *flags]
    subprocess.run([*compiler, ROOT / "tests" / source, "-o", path], check=True)
    return ctypes.CDLL(str(path))
