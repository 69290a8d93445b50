"""Renders a plan into a self-contained CMake project."""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jinja2

from attngen_families.axes import Axis, Value, spell
from attngen_families.errors import UserError
from attngen_families.family import BACKENDS
from attngen_generator.paths import CMAKE_PROJECT, TEMPLATES
from attngen_generator.plan.kernel import Kernel
from attngen_generator.plan.planner import Plan
from attngen_generator.render import interface
from attngen_generator.spec.variants import cuda
from attngen_generator.spec.variants.axis import VariantAxis, definitions_of

_TEMPLATE_SUFFIXES = (".h", ".cuh", ".cpp", ".j2")
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
_VALUE_SET_BITS = 128  # as in templates/host/table/table.h


@dataclass(frozen=True)
class Sources:
    files: Mapping[str, bytes]  # by path inside the project
    cubins: Mapping[Kernel, str]  # each one's file name, which holds a digest of all that it is made from


def digest(*parts: str | bytes) -> str:
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]


def render(plan: Plan) -> Sources:
    # Read once, so that an edit during the build cannot make a digest disagree with what is compiled.
    templates = _templates()
    files = {path: data for path, data in templates.items() if not path.endswith(".j2")}
    files |= _read(CMAKE_PROJECT, (path for path in CMAKE_PROJECT.iterdir() if path.is_file()))
    renderer = _Renderer(templates)
    files |= interface.sources(renderer.render)
    closure = _IncludeClosure(files)

    recipe = files["compile_kernel.cmake"], files["prelude.cuh"]
    cubins = {}
    for kernel in plan.kernels:
        source = files[f"generated/kernels/{kernel.name}.cu"] = renderer.kernel(kernel)
        made_from = digest(source, closure.digest(source), kernel.arch, *recipe)
        cubins[kernel] = f"{kernel.name}-{made_from}.cubin"

    context = {"families": list(plan.every_family.values()), "backends": BACKENDS, "cubins": cubins}
    files["generated/keys.h"] = renderer.render("host/table/keys.h.j2", context)
    files["generated/table.cpp"] = renderer.render("host/table/data.cpp.j2", context)
    files["generated/cubins.cpp"] = renderer.render("host/table/cubins.cpp.j2", context)
    if any(family.takes_variants for family in plan.every_family.values()):
        variants = {"variants": list(plan.definitions.values())}
        files["generated/variants.cpp"] = renderer.render("attention/variant/table.cpp.j2", variants)
    listing = (f"{kernel.name} {kernel.arch} {cubin}\n" for kernel, cubin in cubins.items())
    files["generated/kernels.txt"] = "".join(listing).encode()
    files["generated/host_sources.txt"] = "".join(
        f"{path}\n" for path in files if path.endswith(".cpp")
    ).encode()
    return Sources(files, cubins)


def write_common_headers(folder: Path) -> None:
    """For code that is compiled against templates/ without a plan. Search `folder` and its `include`."""
    for path, header in interface.common_headers(_Renderer(_templates()).render).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(header)


def _templates() -> dict[str, bytes]:
    return _read(TEMPLATES, (path for path in TEMPLATES.rglob("*") if path.suffix in _TEMPLATE_SUFFIXES))


def _read(root: Path, paths: Iterable[Path]) -> dict[str, bytes]:
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths) if path.is_file()}


class _IncludeClosure:
    """Finds the project's headers that a source includes, under any #if, directly or not."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._files = files
        self._header_digest = cache(lambda path: digest(path, files[path]))
        self._header_includes = cache(lambda path: self._includes(files[path], posixpath.dirname(path)))

    def digest(self, source: bytes) -> str:
        seen: set[str] = set()
        pending = self._includes(source, "")
        while pending:
            seen |= pending
            pending = set().union(*map(self._header_includes, pending)) - seen
        return digest(*map(self._header_digest, sorted(seen)))

    def _includes(self, text: bytes, folder: str) -> set[str]:
        names = [name.decode() for name in _INCLUDE.findall(text)]
        paths = {
            posixpath.normpath(posixpath.join(root, n)) for n in names for root in (folder, "", "include")
        }
        return paths & self._files.keys()


class _Renderer:
    def __init__(self, templates: Mapping[str, bytes]) -> None:
        self._jinja = jinja2.Environment(
            loader=jinja2.DictLoader({path: data.decode() for path, data in templates.items()}),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        self._jinja.filters.update(spell=spell, literal=_literal, value_set=_value_set)

    def render(self, template: str, context: Mapping[str, object]) -> bytes:
        try:
            return self._jinja.get_template(template).render(context).encode()
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"{TEMPLATES / str(error.name)}:{error.lineno}: {error.message}") from None
        except jinja2.TemplateError as error:
            raise UserError(f"{TEMPLATES / template}: {type(error).__name__}: {error}") from None

    def kernel(self, kernel: Kernel) -> bytes:
        def option(axis: str, value: Value = True) -> str:
            """Whether the axis has this value, as a C++ Option."""
            values = kernel.serves[axis]
            return "Option::" + ("off" if value not in values else "on" if len(values) == 1 else "runtime")

        family = kernel.family
        cpp = {axis.name: option(axis.name) for axis in family.listed_axes if axis.is_flag}
        cpp |= {a.name: _literal(kernel.fixed[a.name], a) for a in family.listed_axes if a.compiled}
        definition = definitions_of(family).get(str(kernel.fixed.get("variant")))
        context = {
            "name": kernel.name,
            "backend": kernel.backend.name,
            "sm": kernel.sm,
            "tiles": SimpleNamespace(**kernel.tiles),  # in a dict, Jinja would find the method `keys`
            "fixed": kernel.fixed,
            "cpp": cpp,
            "option": option,
            "variant": definition and cuda.emit(definition),
        }
        return self.render(family.template, context)


def _literal(value: Value, axis: Axis) -> str:
    if isinstance(axis, VariantAxis):
        return str(axis.values.index(value))
    return f"{axis.cpp_type}::{value}" if isinstance(value, str) else spell(value)


def _value_set(kernel: Kernel) -> str:
    """What a kernel serves, as a C++ ValueSet: a bit for each value of each axis, in their declared order."""
    family = kernel.family
    served = [value in kernel.serves[axis.name] for axis in family.listed_axes for value in axis.values]
    high, low = divmod(sum(1 << bit for bit, is_served in enumerate(served) if is_served), 1 << 64)
    assert len(served) <= _VALUE_SET_BITS, f"the axes of {family.name} have outgrown ValueSet"
    return f"value_set({high:#x}, {low:#x})"
