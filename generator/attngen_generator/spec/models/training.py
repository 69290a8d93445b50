"""What training adds to the spec of some models."""

from collections.abc import Iterator
from typing import Any

from attngen_families.registry import families

_Entry = dict[str, Any]


def training_entries(prefill: list[_Entry]) -> Iterator[tuple[str, _Entry]]:
    """The backward kernels for all that these entries serve."""
    for entry in prefill:
        kept = {part: _backward_axes(values) for part, values in entry.items()}
        yield "backward", kept
        yield "bias_gradients", {"matrix": {"dtype": kept["matrix"]["dtype"]}}
    yield from ((family, {"matrix": {}}) for family in ("merge", "merge_gradients"))


def _backward_axes(values: _Entry) -> _Entry:
    return {axis: value for axis, value in values.items() if axis in families()["backward"].axis}
