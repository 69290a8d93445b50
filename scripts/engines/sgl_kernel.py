"""Takes the place of SGLang's compiled kernels, which need a CUDA build of torch.

SGLang imports their names even where it runs PyTorch's operators instead. Any call raises.
"""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

__path__: list[str] = []


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("__"):
        raise AttributeError(name)

    def absent(*args: object, **options: object) -> NoReturn:
        raise RuntimeError(f"SGLang called its kernel {name}, which is not installed")

    return absent


class _Submodules(importlib.abc.Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        # Where scalar_type cannot be imported, SGLang has a working substitute.
        is_ours = name.startswith(f"{__name__}.") and "scalar_type" not in name
        return importlib.util.spec_from_loader(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_Submodules())
