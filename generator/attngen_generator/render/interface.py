"""The sources that follow from the declared operations."""

from collections.abc import Callable, Mapping
from pathlib import PurePosixPath

from attngen_families.operation import Operation
from attngen_families.registry import demands, headers, operations
from attngen_generator.render import binding, c_headers
from attngen_generator.render.checks import Checks

Render = Callable[[str, Mapping[str, object]], bytes]  # fills in a template


def common_headers(render: Render) -> dict[str, bytes]:
    """Those that kernels may include too: the C interface, and the names of their demands."""
    return {"generated/demands.h": render("host/demands.h.j2", {"demands": demands()})} | {
        f"include/{c_headers.path_of(module.__name__)}": c_headers.header(module, declarations).encode()
        for module, declarations in headers().items()
    }


def sources(render: Render) -> dict[str, bytes]:
    files, includes = common_headers(render), []
    for module, declarations in headers().items():
        includes.append(header := c_headers.path_of(module.__name__))
        checks = [Checks(each) for each in declarations if issubclass(each, Operation)]
        path = f"generated/arguments/{PurePosixPath(header).name}"
        files[path] = render("host/arguments.h.j2", {"header": header, "all_checks": checks})
    if operations():
        context = {"includes": includes, "operations": operations(), "readers": binding.readers}
        files["binding/operations.cpp"] = render("binding/operations.cpp.j2", context)
    return files
