"""Reads a config.json, and checks each field as it is asked for."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from attngen_families.errors import UserError, quote

MAX_BYTES = 32 << 20
_LARGEST_NUMBER = 1 << 40
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Config:
    """Architectures name one thing differently, so each getter takes the first of some names that is set."""

    fields: Mapping[str, Any]
    where: str

    @property
    def model_type(self) -> str:
        return self.text("model_type") or ""

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """A field that is null stays so: that is how a config turns a default off."""
        return replace(self, fields={**defaults, **self.fields})

    def overridden(self, other: "Config") -> "Config":
        return replace(self, fields={**self.fields, **other.fields})

    def at_layer(self, index: int, names: Iterable[str]) -> "Config":
        """Any of these fields may be a list, with a value for each layer."""
        lists = {name: value for name in names if isinstance(value := self.fields.get(name), list)}
        for name, values in lists.items():
            if index >= len(values):
                raise self.fault(name, "one number, or a list with one for each layer")
        return replace(
            self, fields={**self.fields, **{name: values[index] for name, values in lists.items()}}
        )

    def has(self, *names: str) -> bool:
        return self._first(names) is not None

    def size(self, *names: str) -> int | None:
        if (name := self._first(names)) is None:
            return None
        number = self._number(name, self.fields[name])
        if not 1 <= number <= _LARGEST_NUMBER or number % 1:
            raise self.fault(name, "a positive whole number")
        return int(number)

    def number(self, *names: str) -> float:
        """0 if it is not set."""
        name = self._first(names)
        return 0 if name is None or self.fields[name] is False else self._number(name, self.fields[name])

    def numbers(self, name: str) -> list[float]:
        return [self._number(name, item) for item in self._of_type(name, list, "a list") or []]

    def flag(self, name: str) -> bool | None:
        if not self.has(name):
            return None
        if (truth := _TRUTHS.get(str(self.fields[name]).strip().lower())) is None:
            raise self.fault(name, "true or false")
        return truth

    def text(self, *names: str) -> str | None:
        name = self._first(names)
        return name and str(self._of_type(name, str, "text")).strip().lower()

    def words(self, *names: str) -> list[str]:
        items = self._of_type(name, list, "a list") if (name := self._first(names)) else []
        return [str(item).strip().lower() for item in items]

    def section(self, name: str) -> "Config":
        """A nested object, which is empty if it is not set."""
        return Config(self._of_type(name, dict, "an object") or {}, f"{self.where}: {name}")

    def fault(self, name: str, needed: str) -> UserError:
        return UserError(
            f"{self.where}: {name} is {quote(json.dumps(self.fields[name]))}. It must be {needed}."
        )

    def _first(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if self.fields.get(name) is not None), None)

    def _of_type(self, name: str, kind: type, needed: str) -> Any:
        if self.has(name) and not isinstance(self.fields[name], kind):
            raise self.fault(name, needed)
        return self.fields.get(name)

    def _number(self, name: str, value: Any) -> float:
        if not isinstance(value, bool):
            with suppress(TypeError, ValueError, OverflowError):
                return float(value)
        raise self.fault(name, "a number")


def read(path: Path) -> Config:
    """Takes the file, or the model's folder."""
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        is_hub_name = not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.json)", str(path))
        remedy = (
            f" To fetch one: hf download {path} config.json --local-dir {path.name}" if is_hub_name else ""
        )
        raise UserError(f"There is no {file}. --model takes a config.json, or a folder with one.{remedy}")
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    not_a_config = f"{file}: this is not a model's config. Give its config.json, or its folder."
    try:
        fields = json.loads(data) if len(data) <= MAX_BYTES else None
    except json.JSONDecodeError as error:
        hint = "It allows no comments, ``` lines or trailing commas." if error.doc.strip() else "It is empty."
        raise UserError(f"{file}:{error.lineno}: this is not JSON: {error.msg}. {hint}") from None
    except UnicodeDecodeError:
        raise UserError(f"{file}: this is not UTF-8 text. Give the model's config.json, as UTF-8.") from None
    except (RecursionError, ValueError):
        raise UserError(not_a_config) from None
    if not isinstance(fields, dict):
        raise UserError(not_a_config)
    return Config(fields, str(file))
