"""Compiles the emulated card and kernels for it. Results are kept by their content."""

import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tvm_ffi.libinfo
from tests.support.emulator.translate import translate
from tests.support.paths import ROOT, SUPPORT

HERE = Path(__file__).parent
COMPILER = [
    "g++",
    "-std=c++17",
    "-fPIC",
    "-mavx2",
    "-mfma",
    "-mf16c",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
]
CARD_FLAGS = ["-O2", "-fno-omit-frame-pointer", "-fno-semantic-interposition", "-Wall", "-Wextra"]
KERNEL_FLAGS = [
    *("-O1", "-g1", "-w", "-fpermissive", "-fwrapv", "-fno-math-errno", "-ffp-contract=off"),
    *("-fvisibility=hidden", "-fno-gnu-unique", "-fno-exceptions", "-ftrivial-auto-var-init=pattern"),
    # For the calls that they insert, which card/instrumentation.cpp answers. No sanitizer is linked.
    *("-fsanitize=thread,alignment,integer-divide-by-zero", "--param=tsan-instrument-func-entry-exit=0"),
]


def run(*command, source=None):
    result = subprocess.run([*map(str, command)], input=source, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"The emulator cannot compile this:\n{result.stderr[:6000]}")
    return result.stdout


def kept(name, contents, make):
    """The file that `make(path)` writes, unless it has already done so for these contents."""
    store = Path(os.environ.get("ATTNGEN_CUBIN_STORE", ROOT / "build/out/cubins")).with_name("emulated")
    path = store / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}.so"
    if not path.exists():
        store.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=store) as scratch:
            make(made := Path(scratch) / path.name)
            made.replace(path)
    return path


def cuda_include():
    from attngen_generator.build.tools import find_nvcc

    nvcc = find_nvcc(None, [90]).path
    steps = subprocess.run(
        [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
    ).stderr
    return steps.split('INCLUDES="')[1].split('"')[0]


def build_driver():
    """A libcuda.so.1 that leaves to the fake driver all that it does not define itself."""
    fake, sources = SUPPORT / "fake_driver.cpp", sorted(HERE.rglob("*.cpp"))

    def compile_into(path, *arguments, source=None):
        includes = [cuda_include(), f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
        run(*COMPILER, *includes, "-o", path, *arguments, source=source)

    def make(path):
        as_one = "".join(f'#include "{source}"\n' for source in sources)  # a third of the time
        with ThreadPoolExecutor() as pool:
            base = pool.submit(
                kept, "fake_driver", fake.read_bytes(), lambda to: compile_into(to, "-shared", fake)
            )
            compile_into(path.with_suffix(".o"), *CARD_FLAGS, "-c", "-xc++", "-", source=as_one)
        linked = [path.with_suffix(".o"), "-Wl,--no-as-needed", base.result(), "-ldl"]
        run(*COMPILER, "-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic-functions", "-o", path, *linked)

    files = [fake, *sources, *sorted(HERE.glob("*/*.h"))]
    return kept("libcuda", [COMPILER, CARD_FLAGS, *map(Path.read_bytes, files)], make)


def build_kernel(source, sm, includes):
    """A shared object with the entry points of a CUDA source."""
    options = [f"-D__CUDA_ARCH__={sm}0", "-DNDEBUG", "-include", HERE / "kernel/builtins.h"]
    text = translate(run(*COMPILER, "-E", *options, *(f"-I{path}" for path in includes), "-xc++", source))

    def make(path):
        run(
            *COMPILER, *KERNEL_FLAGS, "-c", "-o", path.with_suffix(".o"), "-xc++-cpp-output", "-", source=text
        )
        run(*COMPILER, "-shared", "-o", path, path.with_suffix(".o"))

    return kept(source.stem[:100], [COMPILER, KERNEL_FLAGS, text], make)
