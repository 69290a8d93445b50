"""Finds the declarations. Any module in a family's folder may hold some."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType

import attngen_families
from attngen_families.demands import DEMANDS
from attngen_families.family import Family
from attngen_families.operation import CEnum, Operation, Struct

Declaration = type[Struct] | type[CEnum]

# Each may use those before it.
FOLDERS = ("attention", "cache", "mla", "indexer", "pooling", "linear", "generation")


def _modules() -> list[ModuleType]:
    found = walk_packages(attngen_families.__path__, f"{attngen_families.__name__}.")
    return [import_module(module.name) for module in found if module.name.count(".") > 1]


def demands() -> Mapping[str, str]:
    """In the order of their numbers, which are compiled into kernels."""
    declared = {
        module.__name__.split(".")[1]: module.DEMANDS for module in _modules() if hasattr(module, "DEMANDS")
    }
    return DEMANDS | {name: text for folder in FOLDERS for name, text in declared.get(folder, {}).items()}


@cache
def families() -> Mapping[str, Family]:
    """By their keys in a spec."""
    declared = {module.FAMILY.name: module.FAMILY for module in _modules() if hasattr(module, "FAMILY")}
    return dict(sorted(declared.items()))


@cache
def headers() -> Mapping[ModuleType, list[Declaration]]:
    """Each module that declares operations, structs or enums is one header of the C interface."""
    found = {
        module: [
            value
            for value in vars(module).values()
            if isinstance(value, type)
            and issubclass(value, (Struct, CEnum))
            and value.__module__ == module.__name__
        ]
        for module in _modules()
    }
    return {module: declared for module, declared in found.items() if declared}


def operations() -> list[type[Operation]]:
    return [each for declared in headers().values() for each in declared if issubclass(each, Operation)]
