"""The rows of this folder's YAML files. rows.yaml goes with workloads.py, and any other with its namesake."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from .workloads import Workload


@dataclass(frozen=True)
class Row:
    name: str
    module: str
    about: str
    workload: str
    arguments: dict[str, Any]
    recorded: dict[str, float] = field(default_factory=dict)
    floor: float | None = None
    target: float | None = None
    host_limit: float | None = None

    def build(self, **changes: Any) -> "Workload":
        """Allocates the inputs. `changes` replace the row's own arguments."""
        module = importlib.import_module(f".{self.module}", __package__)  # reports are made without torch
        workload: Workload = getattr(module, self.workload)(**self.arguments | changes)
        return workload


_MAIN = Path(__file__).with_name("rows.yaml")
_PATHS = {"workloads": _MAIN} | {
    path.stem: path for path in sorted(_MAIN.parent.glob("*.yaml")) if path != _MAIN
}
_FILES = {module: yaml.safe_load(path.read_text()) for module, path in _PATHS.items()}
RECORDED_ON: str = _FILES["workloads"]["recorded_on"]
ROWS = {
    name: Row(name, module, arguments=entry.pop("with"), **entry)
    for module, file in _FILES.items()
    for name, entry in file["rows"].items()
}
assert len(ROWS) == sum(len(file["rows"]) for file in _FILES.values()), "two rows have one name"
