"""manifest.json: the one file through which anything finds a built library, and learns what it holds."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from attngen_families import regions, release
from attngen_families.axes import HEAD_DIM, Value, Variant, to_json
from attngen_families.errors import UserError
from attngen_families.family import Family
from attngen_families.regions import Region
from attngen_families.release import Json
from attngen_generator.plan.kernel import Kernel

# By which one is told from another program's file of that name.
KEYS = frozenset(["id", "generator", "nvcc", "sms", "families", "variants", "kernels", *release.BINARIES])


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def describe_family(family: Family) -> Json:
    return {"axes": {axis.name: list(axis.values) for axis in family.listed_axes}}


def describe_kernel(kernel: Kernel, reached: Region) -> Json:
    serves: Json = {axis.name: axis.in_order(kernel.serves[axis.name]) for axis in kernel.family.listed_axes}
    if kernel.size:
        serves["head_dim"] = to_json(kernel.size)
    return {
        "name": kernel.name,
        "family": kernel.family.name,
        "backend": kernel.backend.name,
        "gated": kernel.backend.is_gated,
        "sm": kernel.sm,
        "tiles": dict(kernel.tiles),
        "serves": serves,
        "variants": regions.count(reached),
        "examples": [
            {axis: to_json(value) for axis, value in example.items()}
            for example in _examples(kernel.family, reached)
        ],
    }


def _examples(family: Family, region: Region) -> Iterator[Variant]:
    """A few variants that between them show every value in the region; of head sizes, the two extremes."""
    hull = regions.hull(region)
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


def load_manifest(folder: Path) -> Json:
    """The manifest of a library that has this interface, and whose files are as they were built."""
    if not (folder / release.MANIFEST).is_file() and not release.is_prebuilt(folder):
        raise UserError(
            f"There is no library in {folder}. Build one with gen-kernels, or name another folder."
        )
    try:
        return release.read_manifest(folder)
    except release.UnusableLibrary as error:
        raise UserError(str(error)) from None
