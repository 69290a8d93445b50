"""What the declaration of a kernel family is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from attngen_families.axes import HEAD_DIM, SM, Axis, Variant
from attngen_families.regions import Box, Condition

# Numbered as in templates/host/kernel.h.
BACKENDS = ("any", "portable", "hopper", "blackwell")

Tiles = Mapping[str, int]
Choices = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Rule:
    """Variants that a family cannot serve, or that a spec leaves out."""

    why: str
    when: Condition


@dataclass(frozen=True, eq=False)
class Loader:
    """One of the forms of a back end's kernel, where no single form serves every variant."""

    name: str
    serves: Condition = field(default_factory=dict)
    # Flags that no call asks of it but by way of another loader's, which its kernels' names leave out.
    unnamed: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Backend:
    name: str
    sms: tuple[int, ...]
    # From a row of the tile table (with dim_qk and dim_v), the compiled axes' values and the loader, to what
    # follows from them: at least threads, shared_bytes and blocks_per_sm, which is cut to those that fit.
    # Without a table it also gives the tile fields, unless tuning has.
    derive: Callable[[Tiles, Variant], Tiles]
    tile_table: str = ""  # a file of specs/tiles, which a family with a head_dim needs
    tile_fields: tuple[str, ...] = ()
    # From what `derive` takes, to the values that tuning may give each of the tile fields, in rising order.
    tile_choices: Callable[[Tiles, Variant], Choices] | None = None
    loaders: tuple[Loader, ...] = (Loader(""),)  # in order of preference
    arch_suffix: str = ""  # "a" for instructions that only this very SM has
    # It serves some variants, once verified on the card, so the next back end is built beside it.
    is_gated: bool = False


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    template: str  # of one kernel's source, below templates/
    axes: tuple[Axis, ...]  # all but sm
    backends: tuple[Backend, ...]  # in order of preference
    rules: tuple[Rule, ...] = ()
    # What its launcher reads of a kernel's tiles, beyond `Tiles` in host/kernel.h. Each has its C++ type.
    tile_struct: Mapping[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()  # the families whose kernels its calls launch too, which tuning must build
    takes_variants: bool = False  # it gains the axis `variant` in a spec that defines some

    @property
    def folder(self) -> str:
        """Its name in families/, templates/, src/attngen/_families/ and tests/families/."""
        return self.template.partition("/")[0]

    @cached_property
    def axis(self) -> Mapping[str, Axis]:
        """Every axis by its name, sm first."""
        return {axis.name: axis for axis in (SM, *self.axes)}

    @cached_property
    def listed_axes(self) -> tuple[Axis, ...]:
        """The axes on which a kernel serves a list of values: all but sm and head_dim."""
        return tuple(axis for axis in self.axes if axis is not HEAD_DIM)

    @cached_property
    def everything(self) -> Box:
        return {name: frozenset(axis.values) for name, axis in self.axis.items()}

    def sms(self, backend_name: str) -> list[int]:
        """Where the family has a back end of that name, which may be "any"."""
        backends = [backend for backend in self.backends if backend_name in ("any", backend.name)]
        return sorted({sm for backend in backends for sm in backend.sms})
