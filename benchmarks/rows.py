"""The rows of rows.yaml."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

if TYPE_CHECKING:
    from .workloads import Workload


@dataclass(frozen=True)
class Row:
    name: str
    about: str
    workload: str
    arguments: dict[str, Any]
    recorded: dict[str, float] = field(default_factory=dict)
    floor: float | None = None
    target: float | None = None
    host_limit: float | None = None

    def build(self, **changes: Any) -> "Workload":
        """Allocates the inputs. `changes` replace the row's own arguments."""
        from . import workloads  # reports are made without torch

        workload: Workload = getattr(workloads, self.workload)(**self.arguments | changes)
        return workload


_FILE = yaml.safe_load(Path(__file__).with_name("rows.yaml").read_text())
RECORDED_ON: str = _FILE["recorded_on"]
ROWS = {name: Row(name, arguments=entry.pop("with"), **entry) for name, entry in _FILE["rows"].items()}
