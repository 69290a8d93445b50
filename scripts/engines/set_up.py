#!/usr/bin/env python3
"""Unpacks vLLM and SGLang into build/out/engines, where the tests run them on the CPU.

Run it with the Python of .venv, whose torch the engines use. It does nothing if the folder is up to date.
"""

import fnmatch
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SITE = HERE.parents[1] / "build/out/engines"

# Code for GPUs, and data that no test reads: together, most of the wheels' size.
UNUSED = [
    "*.data/*",
    "mistral_common/data/*",
    "pycountry/locales/*",
    "sglang/*.so",
    "sglang/multimodal_gen/apps/*",
    "sglang/multimodal_gen/test/*",
    "torchvision.libs/*",
    "torchvision/*.so",
    "triton/backends/nvidia/lib/cupti/*",
    "vllm/*.so",
    "vllm/third_party/deep_gemm/*",
    "vllm/third_party/fmha_sm100/*",
    "vllm/vllm-rs",
]


def fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.*")))
    return f"{sys.implementation.cache_tag} {hashlib.sha256(sources).hexdigest()}"


def unpack_pins() -> None:
    """pip would install the engines' own releases of torch and CUDA too, which take gigabytes."""
    unused = re.compile("|".join(map(fnmatch.translate, UNUSED)))
    with tempfile.TemporaryDirectory() as downloads:
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--only-binary=:all:"]
        options += ["--dest", downloads, "--requirement", str(HERE / "pins.txt")]
        subprocess.run([sys.executable, "-m", "pip", "download", *options], check=True)
        for path in Path(downloads).iterdir():
            with zipfile.ZipFile(path) as wheel:
                wheel.extractall(SITE, [name for name in wheel.namelist() if not unused.match(name)])


def do_without_compiled_operators() -> None:
    shutil.copy(HERE / "sgl_kernel.py", SITE)
    # This file declares torchvision's operators. The engines use only its transforms.
    (SITE / "torchvision/_meta_registrations.py").write_text("")


def main() -> None:
    stamp = SITE / "fingerprint"
    if stamp.exists() and stamp.read_text() == fingerprint():
        return
    shutil.rmtree(SITE, ignore_errors=True)
    unpack_pins()
    do_without_compiled_operators()
    stamp.write_text(fingerprint())


if __name__ == "__main__":
    main()
