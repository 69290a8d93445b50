"""One compiled kernel: what it serves, and what it is called."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from attngen_families import cards
from attngen_families.axes import Axis, HeadDim, Value, Variant, spell
from attngen_families.family import Backend, Family, Loader, Tiles
from attngen_families.regions import Box
from attngen_generator.spec.variants.definition import NO_VARIANT


@dataclass(frozen=True, eq=False)
class Kernel:
    family: Family
    backend: Backend
    loader: Loader
    size: HeadDim | None
    serves: Box  # all that its code can take, whether or not the spec lists it
    tiles: Tiles

    @cached_property
    def fixed(self) -> Variant:
        """The axes on which it serves one value alone."""
        return {axis: next(iter(values)) for axis, values in self.serves.items() if len(values) == 1}

    @property
    def sm(self) -> int:
        sm = self.fixed["sm"]
        assert isinstance(sm, int)
        return sm

    @property
    def arch(self) -> str:
        return f"sm_{self.sm}{self.backend.arch_suffix}"

    @cached_property
    def tiles_by_card(self) -> dict[int, Tiles]:
        """From its own SM on, and from each later one that runs it with room for fewer blocks."""
        result, blocks = {self.sm: self.tiles}, self.tiles["blocks_per_sm"]
        for sm in cards.served_by(self.sm):
            room = cards.resident_blocks(sm, self.tiles["threads"], self.tiles["shared_bytes"])
            if room < blocks:
                result[sm], blocks = {**self.tiles, "blocks_per_sm": room}, room
        return result

    @cached_property
    def pinned(self) -> tuple[Axis, ...]:
        """The axes that the general kernel takes at run time, and this one does not."""
        return tuple(
            axis
            for axis in self.family.axes
            if not axis.compiled
            and len(self.serves[axis.name]) < len(self.loader.serves.get(axis.name, axis.values))
        )

    @cached_property
    def name(self) -> str:
        return "_".join(filter(None, self._name_parts()))

    def _name_parts(self) -> Iterator[str]:
        yield from (self.family.name, f"sm{self.sm}", self.backend.name, self.loader.name)
        if self.size:
            yield f"d{self.size}".replace("/", "v")
        compiled = [axis for axis in self.family.listed_axes if axis.compiled and axis.name != "variant"]
        yield from (
            _label(axis, self.fixed[axis.name]) for axis in compiled if self.fixed[axis.name] or not axis.rare
        )
        # "lean" stands for all the rare flags that are off, where none is left to run time.
        pinned = [axis for axis in self.pinned if axis.name not in self.loader.unnamed]
        absent = [axis for axis in pinned if axis.rare and not self.fixed[axis.name]]
        all_fixed = all(axis.name in self.fixed for axis in self.family.axes if axis.rare)
        lean = all_fixed and not all(axis.bulky for axis in absent)
        # It goes without saying that the bulky flags are off, and "patterns" says that they are not.
        bulky = [axis for axis in self.family.axes if axis.bulky]
        patterns = any(axis.name not in self.fixed for axis in bulky)
        unsaid = absent if lean else [axis for axis in absent if axis.bulky and not patterns]
        yield from (_label(axis, self.fixed[axis.name]) for axis in pinned if axis not in unsaid)
        yield "lean" if lean else "patterns" if patterns else ""
        if (variant := self.fixed.get("variant", NO_VARIANT)) != NO_VARIANT:
            yield f"variant_{variant}"  # last, so that no name can pass for other labels


def _label(axis: Axis, value: Value) -> str:
    if axis.is_flag:
        return axis.name if value else f"no_{axis.name}"
    return axis.label.format(name=axis.name, value=spell(value))
