"""The oldest apache-tvm-ffi that attngen accepts. The environment itself holds the newest."""

import os
import subprocess
import sys

from filelock import FileLock
from tests.support.paths import ROOT

VERSION = "0.1.11"


def with_oldest_ffi(environment):
    """The environment of a process that imports it. The first call installs it in build/out."""
    folder = ROOT / f"build/out/tvm-ffi-{VERSION}-{sys.implementation.cache_tag}"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
            subprocess.run([*install, f"apache-tvm-ffi=={VERSION}"], check=True)
    paths = filter(None, [str(folder), environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}
