"""Compiles the kernels' index arithmetic for the CPU, where it is tested without a GPU."""

import ctypes
import subprocess

from tests.support.paths import ROOT

from attngen_generator.render.sources import write_common_headers


def include_flags(scratch):
    """Those with which any header of templates/ compiles. Generated ones go into `scratch`."""
    write_common_headers(scratch)
    return [f"-I{root}{inner}" for root in (ROOT / "templates", scratch) for inner in ("", "/include")]


def load_probe(source, tmp_path_factory, *flags):
    """`source` is a C++ file below tests/."""
    path = tmp_path_factory.mktemp("probe") / "probe.so"
    compiler = ["c++", "-std=c++17", "-shared", "-fPIC", *include_flags(path.parent), *flags]
    subprocess.run([*compiler, ROOT / "tests" / source, "-o", path], check=True)
    return ctypes.CDLL(str(path))
