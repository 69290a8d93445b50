#!/usr/bin/env python3
"""Compares two built libraries, and the Python of their source trees. It needs no GPU.

It imports nothing of attngen, so that the two may come from trees that are laid out differently.
"""

import ctypes
import difflib
import hashlib
import importlib.metadata
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from elftools.elf.elffile import ELFFile

Facts = Mapping[str, object]  # what a build says of each thing, by that thing's name
Call = dict[str, Any]  # a value of each axis

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
BACKENDS = ("any", "portable", "hopper", "blackwell")  # numbered as attngen_backend
SHOWN = 8  # lines of each kind in a part's report
INSTRUCTION_BYTES = 16
_FROM_PTXAS = ("registers", "shared_bytes", "spill_bytes", "stack_bytes", "serialized_wgmma")
_CODE_AND_DATA = (".text.", ".nv.constant", ".nv.global", ".nv.shared")
_MANGLED = re.compile(r"_Z\w+")


def output_of(*command: str | Path, **options: Any) -> str:
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise click.UsageError(f"{command[0]} failed:\n{result.stderr}")
    return str(result.stdout)


class Build:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.manifest = json.loads((folder / "manifest.json").read_bytes())
            self.kernels = {kernel["name"]: kernel for kernel in self.manifest["kernels"]}
            self.path = folder / self.manifest["library"]["path"]
            self.library = ctypes.CDLL(str(self.path))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise click.UsageError(f"There is no usable library in {folder}: {error}") from None

    def plan(self) -> Facts:
        facts = {"sms": self.manifest["sms"]}
        facts |= {f"variant {name}": value for name, value in self.manifest["variants"].items()}
        for name, family in self.manifest["families"].items():
            facts |= {f"{name}'s axis {axis}": values for axis, values in family["axes"].items()}
        for name, kernel in self.kernels.items():
            facts[name] = {key: value for key, value in kernel.items() if key not in _FROM_PTXAS}
        return facts

    def dispatch(self, family: str, call: Call, backend: str, *, as_if_verified: bool) -> str:
        """The C++ table's answer. An axis that the call does not name has its first value."""
        axes = self.manifest["families"].get(family, {}).get("axes")
        if axes is None or any(call.get(axis, values[0]) not in values for axis, values in axes.items()):
            return "no kernel"
        indices = [values.index(call.get(axis, values[0])) for axis, values in axes.items()]
        answer = ctypes.c_char_p()
        self.library.attngen_private_try_unverified(int(as_if_verified))
        status = self.library.attngen_private_dispatch(
            family.encode(),
            (ctypes.c_int32 * len(indices))(*indices),
            *head_dims(call.get("head_dim", 0)),
            call["sm"],
            BACKENDS.index(backend),
            ctypes.byref(answer),
        )
        return "no kernel" if status else (answer.value or b"").decode()

    def c_interface(self) -> Facts:
        """As the C compiler sees the headers."""
        include = self.folder / "include"
        source = "".join(f'#include "{path.relative_to(include)}"\n' for path in sorted(include.rglob("*.h")))
        with tempfile.TemporaryDirectory() as scratch:
            flags = ["-g", "-fno-eliminate-unused-debug-types", "-aux-info", "prototypes", "-o", "all.o"]
            output_of("gcc", *flags, f"-I{include}", "-c", "-xc", "-", input=source, cwd=scratch)
            prototypes = Path(scratch, "prototypes").read_text()
            unit = next(ELFFile(io.BytesIO(Path(scratch, "all.o").read_bytes())).get_dwarf_info().iter_CUs())
        facts = dict(c_types(unit.get_top_DIE()))
        for result, name, parameters in re.findall(r"extern (.*?)(attngen_\w+) (\(.*\));", prototypes):
            exported = "" if hasattr(self.library, name) else ", not exported"
            facts[f"{name}()"] = f"{parameters} -> {result.strip()}{exported}"
        return facts

    def cubins(self) -> dict[str, bytes]:
        """Those in the library itself, so that it needs no work folder."""
        data = self.path.read_bytes()
        elf = ELFFile(io.BytesIO(data))
        cubins = {}
        symbols: Any = elf.get_section_by_name(".symtab")
        for symbol in symbols.iter_symbols():
            if symbol.name.startswith("cubin_"):
                start = next(elf.address_offsets(symbol["st_value"]))
                header = elf.structs.Elf_Ehdr.parse(data[start : start + elf["e_ehsize"]])
                size = max(
                    header[f"e_{t}off"] + header[f"e_{t}num"] * header[f"e_{t}entsize"] for t in ("sh", "ph")
                )
                cubins[symbol.name.removeprefix("cubin_")] = data[start : start + size]
        return {name: cubins[name] for name in self.kernels}

    def sass(self) -> Facts:
        return {
            name: machine_code(cubin) | {key: self.kernels[name][key] for key in _FROM_PTXAS}
            for name, cubin in self.cubins().items()
        }


def head_dims(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size["qk"], size["v"])


def probing_calls(*builds: Build) -> Iterator[tuple[str, Call]]:
    """Every kernel's examples, and every call that differs from one of them on one axis."""
    kernels = [kernel for build in builds for kernel in build.kernels.values()]
    for family in sorted({kernel["family"] for kernel in kernels}):
        own = [kernel for kernel in kernels if kernel["family"] == family]
        examples = [example | {"sm": kernel["sm"]} for kernel in own for example in kernel["examples"]]
        described = [build.manifest["families"].get(family, {"axes": {}})["axes"] for build in builds]
        axes = {axis: values for each in described for axis, values in each.items()}
        axes = {axis: values for axis, values in axes.items() if all(axis in each for each in described)}
        for axis in ("sm", "head_dim"):
            axes[axis] = list({repr(e[axis]): e[axis] for e in examples if axis in e}.values())
        calls = (e | {axis: value} for e in examples for axis, values in axes.items() for value in values)
        yield from ((family, call) for call in {repr(sorted(c.items())): c for c in calls}.values())


def dispatch_tables(old: Build, new: Build) -> tuple[Facts, Facts]:
    kernels = [*old.kernels.values(), *new.kernels.values()]
    backends = sorted({"any", *(kernel["backend"] for kernel in kernels)})
    gates = sorted({False, *(kernel.get("gated", False) for kernel in kernels)})
    before, after = {}, {}
    for (family, call), backend, verified in itertools.product(probing_calls(old, new), backends, gates):
        words = [f"{axis}={value}" for axis, value in call.items() if value is not False]
        name = " ".join([family, *words, f"backend={backend}", *["verified"] * verified])
        before[name] = old.dispatch(family, call, backend, as_if_verified=verified)
        after[name] = new.dispatch(family, call, backend, as_if_verified=verified)
    return before, after


def c_types(unit: Any) -> Iterator[tuple[str, object]]:
    def number(entry: Any, attribute: str) -> int | None:
        return entry.attributes[attribute].value if attribute in entry.attributes else None

    for entry in unit.iter_children():
        name = c_name(entry)
        if entry.tag == "DW_TAG_typedef" and name.startswith("attngen_"):
            entry = entry.get_DIE_from_attribute("DW_AT_type")  # which may have no name of its own
        elif not name.startswith("attngen_"):
            continue
        if entry.tag in ("DW_TAG_structure_type", "DW_TAG_union_type"):
            yield f"sizeof({name})", number(entry, "DW_AT_byte_size")
            for member in entry.iter_children():
                offset = number(member, "DW_AT_data_member_location") or 0
                yield f"{name}.{c_name(member)}", f"{c_type(member)} at {offset}"
        elif entry.tag == "DW_TAG_enumeration_type":
            yield from (
                (c_name(value), number(value, "DW_AT_const_value")) for value in entry.iter_children()
            )
        else:
            yield name, describe_type(entry).strip()


def c_name(entry: Any) -> str:
    return str(entry.attributes["DW_AT_name"].value.decode()) if "DW_AT_name" in entry.attributes else ""


def c_type(entry: Any) -> str:
    return (
        describe_type(entry.get_DIE_from_attribute("DW_AT_type"))
        if "DW_AT_type" in entry.attributes
        else "void"
    )


def describe_type(entry: Any) -> str:
    if entry.tag == "DW_TAG_array_type":
        bounds = (part.attributes["DW_AT_upper_bound"].value for part in entry.iter_children())
        return c_type(entry) + "".join(f"[{bound + 1}]" for bound in bounds)
    if entry.tag == "DW_TAG_subroutine_type":
        return f"{c_type(entry)}({', '.join(map(c_type, entry.iter_children()))})"
    return c_name(entry) or c_type(entry) + {"DW_TAG_pointer_type": "*", "DW_TAG_const_type": " const"}.get(
        entry.tag, ""
    )


def machine_code(cubin: bytes) -> dict[str, object]:
    """The encoded instructions, with their scheduling, and the constants. C++ names are left out."""
    sections = [s for s in ELFFile(io.BytesIO(cubin)).iter_sections() if s.name.startswith(_CODE_AND_DATA)]
    contents = sorted((_MANGLED.sub("", section.name), section.data()) for section in sections)
    code = sum(len(data) for name, data in contents if name.startswith(".text."))
    return {
        "instructions": code // INSTRUCTION_BYTES,
        "digest": hashlib.sha256(repr(contents).encode()).hexdigest()[:12],
    }


def disassembly(cubin: bytes) -> list[str]:
    """Without addresses, so that one more instruction does not change every later line."""
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    nvdisasm = next(str(file.locate()) for file in files if file.match("bin/nvdisasm"))
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        text = output_of(nvdisasm, "-c", file.name)
    return [" ".join(line.split()) for line in re.sub(r"/\*[0-9a-f]+\*/", "", text).splitlines()]


def signatures(tree: Path) -> Facts:
    """Each tree is imported in a process of its own."""
    roots = sorted({str(package.parent.parent) for package in tree.glob("*/attngen*/__init__.py")})
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(roots), "PYTHONDONTWRITEBYTECODE": "1"}
    script = Path(__file__).with_name("public_signatures.py")
    if not (tree / "src/attngen").is_dir():
        raise click.UsageError(f"{tree} is not a source tree of attngen.")
    return dict(json.loads(output_of(sys.executable, script, env=environment)))


def changes(old: object, new: object, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from changes(old.get(key), new.get(key), f"{path}{key} ")
    elif old != new:
        yield f"{path}differ" if path == "examples " else f"{path}{old} → {new}"


def report(part: str, noun: str, old: Facts, new: Facts, shown: int | None) -> bool:
    """Prints one part, and says whether it is the same."""
    kinds = {
        "changed": [
            f"{n}: {', '.join(changes(old[n], new[n]))}" for n in old if n in new and old[n] != new[n]
        ],
        "removed": [name for name in old if name not in new],
        "added": [name for name in new if name not in old],
    }
    counts = ", ".join(f"{len(lines):,} {kind}" for kind, lines in kinds.items() if lines)
    click.echo(f"{part}: {counts or 'same'} ({len({*old, *new}):,} {noun})")
    for kind, lines in kinds.items():
        for line in lines[:shown]:
            click.echo(f"  {kind} {line}")
        if rest := len(lines) - len(lines[:shown]):
            click.echo(f"  and {rest:,} more {kind}")
    return not counts


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("old", type=FOLDER)
@click.argument("new", type=FOLDER)
@click.option("--trees", nargs=2, type=FOLDER, help="The two source trees, for the Python signatures.")
@click.option("--all", "lists_all", is_flag=True, help=f"List every difference, not {SHOWN} of each kind.")
@click.option("--diff", "kernel", metavar="KERNEL", help="Only show how this kernel's disassembly differs.")
def main(old: Path, new: Path, trees: tuple[Path, Path] | None, lists_all: bool, kernel: str | None) -> None:
    """Compare the libraries in two output folders. The exit status is 1 if they differ."""
    before, after = Build(old), Build(new)
    if kernel:
        if kernel not in before.kernels.keys() & after.kernels.keys():
            raise click.UsageError(f"{kernel} is not in both libraries.")
        listings = [disassembly(build.cubins()[kernel]) for build in (before, after)]
        click.echo("\n".join(difflib.unified_diff(listings[0], listings[1], str(old), str(new), lineterm="")))
        sys.exit(listings[0] != listings[1])
    shown = None if lists_all else SHOWN
    same = [
        report("Plan", "kernels and axes", before.plan(), after.plan(), shown),
        report("Dispatch", "calls", *dispatch_tables(before, after), shown),
        report("C interface", "names", before.c_interface(), after.c_interface(), shown),
        report("SASS", "kernels", before.sass(), after.sass(), shown),
    ]
    if trees:
        same.append(report("Python", "names", signatures(trees[0]), signatures(trees[1]), shown))
    else:
        click.echo("Python: not compared, for want of --trees")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
