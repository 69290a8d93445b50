"""The kernel families. Each module here whose name has no leading underscore declares one, as FAMILY."""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from attngen_generator._family import Family


@cache
def families() -> Mapping[str, Family]:
    names = sorted(module.name for module in iter_modules(__path__) if not module.name.startswith("_"))
    declared = [import_module(f"{__name__}.{name}").FAMILY for name in names]
    return {family.name: family for family in declared}
