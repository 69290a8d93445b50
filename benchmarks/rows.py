"""What is measured: the rows of the YAML files in workloads/."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from benchmarks.workloads import Workload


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
        module = importlib.import_module(f"benchmarks.workloads.{self.module}")  # reports need no torch
        workload: Workload = getattr(module, self.workload)(**self.arguments | changes)
        return workload


_PATHS = sorted(Path(__file__).parent.glob("workloads/*.yaml"))
_FILES = {path.stem: yaml.safe_load(path.read_text()) for path in _PATHS}
RECORDED_ON: str = _FILES["attention"]["recorded_on"]
ROWS = {
    name: Row(name, module, arguments=entry.pop("with"), **entry)
    for module, file in _FILES.items()
    for name, entry in file["rows"].items()
}
assert len(ROWS) == sum(len(file["rows"]) for file in _FILES.values()), "two rows have one name"
