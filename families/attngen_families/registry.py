"""Finds the declarations. Any module in a family's folder may hold one."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType

import attngen_families
from attngen_families.family import Family


def _modules() -> list[ModuleType]:
    found = walk_packages(attngen_families.__path__, f"{attngen_families.__name__}.")
    return [import_module(module.name) for module in found if module.name.count(".") > 1]


@cache
def families() -> Mapping[str, Family]:
    """By their keys in a spec."""
    declared = {module.FAMILY.name: module.FAMILY for module in _modules() if hasattr(module, "FAMILY")}
    return dict(sorted(declared.items()))
