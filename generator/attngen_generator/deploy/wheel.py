"""Packs a built library as the distribution attngen-kernels."""

import base64
import hashlib
import io
import os
import stat
import zipfile
from collections.abc import Mapping
from pathlib import Path

from attngen_families import release
from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator.build import c_package, record
from attngen_generator.console import console, counted
from attngen_generator.files import not_ours, write_atomically
from attngen_generator.plan.manifest import load_manifest

_PACKAGE = release.PREBUILT_PACKAGE
_REQUIREMENTS = (f"attngen=={release.__version__}", "apache-tvm-ffi>=0.1.11,<0.2")
_GENERATOR = "gen-kernels"


def pack(library: Path, destination: Path, max_megabytes: float) -> Path:
    """The same library always gives the same bytes."""
    from attngen_generator.deploy import platform_tag  # so that no other command needs pyelftools

    manifest = load_manifest(library)
    binaries = [manifest[role]["path"] for role in release.BINARIES]
    for_c = c_package.published(library)
    if c_package.FILES.keys() - for_c:
        console.print(f"Warning: {library} lacks the C header or CMake package. gen-kernels restores them.")
    records = [name for name in [record.name_in(manifest)] if (library / name).is_file()]
    names = [release.MANIFEST, *binaries, *records, *for_c]
    files = {f"{_PACKAGE}/{name}": (library / name).read_bytes() for name in names}
    files[f"{_PACKAGE}/__init__.py"] = b'"""A prebuilt attngen library, which `import attngen` finds."""\n'

    platform, unusual = platform_tag.tag(files[f"{_PACKAGE}/{name}"] for name in binaries)
    if unusual:
        console.print(
            f"Warning: the library needs {', '.join(unusual)}, so the wheel is tagged {platform}. "
            "pip cannot tell whether a machine has those."
        )
    # With the id in the version, pip replaces an installed library and does not call it up to date.
    version = f"{release.__version__}+{'.'.join(f'sm{sm}' for sm in manifest['sms'])}.id{manifest['id']}"
    for name in records:
        version += f".verified{hashlib.sha256(files[f'{_PACKAGE}/{name}']).hexdigest()[:8]}"
    tag, info = f"py3-none-{platform}", f"{_PACKAGE}-{version}.dist-info"
    files |= {f"{info}/{name}": text.encode() for name, text in _metadata(manifest, version, tag).items()}
    files[f"{info}/RECORD"] = _listing(files, f"{info}/RECORD").encode()

    wheel = _zipped(files)
    if len(wheel) > max_megabytes * 1e6:
        raise UserError(
            f"The wheel would take {len(wheel) / 1e6:.1f} MB, and --max-size is {max_megabytes:g}. "
            "Raise it, or build less with --sm, --model or --only."
        )
    path = destination / f"{_PACKAGE}-{version}-{tag}.whl"
    if os.path.lexists(path) and not _is_ours(path, f"{info}/WHEEL"):
        raise not_ours(path)
    destination.mkdir(parents=True, exist_ok=True)
    write_atomically(path, wheel)
    console.print(f"Packed {counted(len(manifest['kernels']), 'kernel')} in {len(wheel) / 1e6:.1f} MB.")
    return path


def _metadata(manifest: Json, version: str, tag: str) -> dict[str, str]:
    sms = ", ".join(map(str, manifest["sms"]))
    headers = {
        "METADATA": {
            "Metadata-Version": "2.1",
            "Name": "attngen-kernels",
            "Version": version,
            "Summary": f"Kernels for attngen, prebuilt for SM {sms} with CUDA {manifest['nvcc']}",
        },
        "WHEEL": {
            "Wheel-Version": "1.0",
            "Generator": f"{_GENERATOR} {release.__version__}",
            "Root-Is-Purelib": "false",
            "Tag": tag,
        },
    }
    texts = {name: "".join(f"{k}: {v}\n" for k, v in fields.items()) for name, fields in headers.items()}
    texts["METADATA"] += "".join(f"Requires-Dist: {requirement}\n" for requirement in _REQUIREMENTS)
    return texts


def _listing(files: Mapping[str, bytes], own_name: str) -> str:
    def line(name: str, data: bytes) -> str:
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        return f"{name},sha256={digest},{len(data)}\n"

    return "".join(line(name, data) for name, data in files.items()) + f"{own_name},,\n"


def _zipped(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (stat.S_IFREG | (0o755 if name.endswith(".so") else 0o644)) << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _is_ours(path: Path, description: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return f"Generator: {_GENERATOR} ".encode() in archive.read(description)
    except (OSError, KeyError, zipfile.BadZipFile):
        return False
