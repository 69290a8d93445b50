"""Builds the blackwell kernels for an H100, against the model of tensor memory in this folder.

python tests/families/attention/blackwell/modelled_library.py OUT [BREAKAGE]
"""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SOFTMAX, BLOCK = "attention/prefill/blackwell/softmax.cuh", "attention/prefill/blackwell.cuh"

# Each is a file, a piece of it, what replaces that, and the model's complaint.
BREAKAGES = {
    "early_read": (
        SOFTMAX,
        "storage_.scores.await_full(use_);",
        "__nanosleep(500000);",
        "a result is read before its wait",
    ),
    "open_load": (
        SOFTMAX,
        "tcgen05::wait_for_load(scores);",
        "",
        "before the wait for a load|a load was never waited for",
    ),
    "open_store": (SOFTMAX, "tcgen05::wait_for_stores();", "", "before the wait for a store"),
    "wrong_row": (BLOCK, "first_row = warp % 4 * 32;", "first_row = (warp + 1) % 4 * 32;", "a wrong row"),
    "leak": (
        BLOCK,
        "tcgen05::deallocate(storage.tensor_memory, storage.kColumns)",
        "",
        "leaks its allocation",
    ),
}


def _replace(path, old, new):
    text = path.read_text()
    assert text.count(old) == 1, f"{path.name} should hold {old!r} once"
    path.write_text(text.replace(old, new))


def lay_model_over(templates):
    for header in (*HERE.glob("*.cuh"), *HERE.glob("*.h")):
        shutil.copy(header, templates / "device/ptx")
    # The model calls functions, which need more registers than a shrunken warp has.
    for change in ("dec", "inc"):
        _replace(templates / "device/ptx/barriers.cuh", f'"setmaxnreg.{change}.sync.aligned.u32 %0;"', '""')
    run = "  prefill::{{ backend }}::run<"
    lifetime = (
        '{% if backend == "blackwell" %}\n  const ptx::tcgen05::model::BlockLifetime lifetime;\n{% endif %}\n'
    )
    _replace(templates / "attention/prefill/kernel.cu.j2", run, lifetime + run)


def main(out, breakage=None):
    from attngen_families.attention.prefill import FAMILY
    from attngen_generator import paths

    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or the build would go on to verify and time these kernels
    with tempfile.TemporaryDirectory() as folder:
        paths.TEMPLATES = shutil.copytree(paths.TEMPLATES, Path(folder) / "templates")
        lay_model_over(paths.TEMPLATES)
        for backend in FAMILY.backends:
            if backend.name == "blackwell":
                object.__setattr__(backend, "sms", (90,))
        spec = HERE / ("broken.yaml" if breakage else "modelled.yaml")
        sys.argv[1:] = [
            "--spec",
            str(spec),
            "--sm",
            "90",
            "--backend",
            "blackwell",
            "--backend",
            "portable",
            "--out",
            out,
        ]
        if breakage:
            path, old, new, _ = BREAKAGES[breakage]
            _replace(paths.TEMPLATES / path, old, new)
        runpy.run_module("attngen_generator")  # only now, as its modules copy the path on import


if __name__ == "__main__":
    main(*sys.argv[1:])
