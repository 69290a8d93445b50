"""Runs a real engine in a process of its own: the one that Python can import, or else build/out/engines."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tests.support.paths import ROOT

SITE = ROOT / "build/out/engines"
SECONDS = int(os.environ.get("ATTNGEN_TEST_ENGINE_SECONDS", "280"))
_LOCAL_ONLY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_ON_CPU = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def folders_of(engine):
    """What the engine needs on the path. Skips the test if it is not set up."""
    if importlib.util.find_spec(engine):
        return []
    if not (SITE / "fingerprint").exists():
        pytest.skip(f"needs {engine}, which scripts/engines/set_up.py sets up")
    return [SITE]


def _declare_entry_points(folder):
    """As pip would from pyproject.toml, so that an engine finds the plug-in of this checkout."""
    tomllib = pytest.importorskip("tomllib", reason="the engines need Python 3.11")
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"].get("entry-points", {})
    lines = []
    for group, entries in groups.items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    metadata = folder / "attngen-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: attngen\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def run(engine, module, request, folder, *, device="cpu", variables=None, path=()):
    """Runs `python -m module`, which calls `answer`, and returns its reply and all that it printed.

    `folder` is this run's own. `path` has more folders to import from, or to find entry points in.
    """
    folders = [*folders_of(engine), folder, *path, ROOT, *filter(None, sys.path)]
    folder.mkdir(parents=True, exist_ok=True)
    _declare_entry_points(folder)
    environment = os.environ | _LOCAL_ONLY | (_ON_CPU if device == "cpu" else {}) | (variables or {})
    environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # compiling an engine takes longer than starting it
    (folder / "request.json").write_text(json.dumps(request))

    with (folder / "log.txt").open("w") as log:
        command = [sys.executable, "-m", module, folder]
        process = subprocess.Popen(
            command, env=environment, cwd=folder, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(SECONDS)
        except subprocess.TimeoutExpired:
            status = f"none in {SECONDS} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # an engine that fails can leave its workers behind
            process.wait()
    printed = (folder / "log.txt").read_text(errors="replace")
    if not (folder / "reply.json").exists():
        pytest.fail(f"{engine} gave no reply (exit status: {status}):\n{printed[-8000:]}", pytrace=False)
    return json.loads((folder / "reply.json").read_text()), printed


def answer(serve):
    """In the engine's process: replies with what `serve` returns for the request's keywords."""
    folder = Path(sys.argv[1])
    reply = serve(**json.loads((folder / "request.json").read_text()))
    (folder / "reply.json").write_text(json.dumps(reply))
