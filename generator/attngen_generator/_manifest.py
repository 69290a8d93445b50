"""manifest.json: the one file through which anything finds a built library, and learns what it holds."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attngen_generator import _paths, _regions
from attngen_generator._axes import HEAD_DIM, Value, Variant, to_json
from attngen_generator._errors import UserError
from attngen_generator._family import Family
from attngen_generator._kernel import Kernel
from attngen_generator._regions import Region

VERSION = 1
FILE_NAME = "manifest.json"
BINARIES = ("library", "binding")

Json = dict[str, Any]


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def describe_kernel(kernel: Kernel, reached: Region) -> Json:
    serves: Json = {axis.name: axis.in_order(kernel.serves[axis.name]) for axis in kernel.family.listed_axes}
    if kernel.size:
        serves["head_dim"] = to_json(kernel.size)
    return {
        "name": kernel.name,
        "family": kernel.family.name,
        "backend": kernel.backend.name,
        **({"gated": True} if kernel.backend.is_gated else {}),
        "sm": kernel.sm,
        "tiles": dict(kernel.tiles),
        "serves": serves,
        "variants": _regions.count(reached),
        "examples": [
            {axis: to_json(value) for axis, value in example.items()}
            for example in _examples(kernel.family, reached)
        ],
    }


def _examples(family: Family, region: Region) -> Iterator[Variant]:
    """A few variants that between them show every value in the region; of head sizes, the two extremes."""
    hull = _regions.hull(region)
    unseen = {axis.name: set(hull[axis.name]) for axis in family.axes}
    if "head_dim" in unseen:
        sizes = HEAD_DIM.in_order(hull["head_dim"])
        unseen["head_dim"] = {sizes[0], sizes[-1]}
    while True:
        box = max(region, key=lambda box: sum(not box[name].isdisjoint(unseen[name]) for name in unseen))
        example: dict[str, Value] = {}
        for axis in family.axes:
            choices = axis.in_order(box[axis.name] & unseen[axis.name] or box[axis.name])
            example[axis.name] = choices[-1] if axis is HEAD_DIM else choices[0]
            unseen[axis.name].discard(example[axis.name])
        yield example
        if not any(unseen.values()):
            return


def read(folder: Path) -> Json:
    """The manifest of a library whose files are as they were built."""
    path = folder / FILE_NAME
    prebuilt = _paths.is_prebuilt(folder)
    if not path.is_file() and not prebuilt:
        raise UserError(
            f"There is no library in {folder}. Build one with gen-kernels, or name another folder."
        )
    try:
        manifest: Json = json.loads(path.read_bytes())
        if manifest["version"] != VERSION:
            raise UserError(f"{path} is from another release of attngen. Build it again, or upgrade attngen.")
        intact = all(sha256(folder / manifest[name]["path"]) == manifest[name]["sha256"] for name in BINARIES)
    except (OSError, ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        remedy = "Install its wheel again, with --force-reinstall," if prebuilt else "Run gen-kernels again"
        raise UserError(f"The library in {folder} is damaged. {remedy} to mend it.")
    return manifest
