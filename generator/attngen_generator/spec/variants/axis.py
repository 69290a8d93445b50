"""The axis `variant`, which the attention families have in a spec that defines variants."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from attngen_families.axes import Axis
from attngen_families.family import Family, Rule
from attngen_families.regions import Box
from attngen_families.registry import families
from attngen_generator.spec.variants.cuda import emit
from attngen_generator.spec.variants.definition import NO_VARIANT, Definition

Definitions = Mapping[str, Definition]

# How tile tables, which know no spec, tell variants apart.
WEIGHT = Axis("variant", (NO_VARIANT, "light", "masking", "heavy"))

_MOST_LIGHT_TERMS, _MOST_LIGHT_ROW_VALUES = 24, 3
_NO_TREES = "a variant cannot have a tree_mask, under which a key's position differs from query to query"


@dataclass(frozen=True, eq=False)
class VariantAxis(Axis):
    definitions: Definitions = field(default_factory=dict)


def families_with(names: Collection[str], definitions: Definitions | None = None) -> dict[str, Family]:
    """Every family, as a spec or a library with variants of these names sees it."""
    axis = VariantAxis(
        "variant", (NO_VARIANT, *names), (NO_VARIANT,), compiled=True, definitions=definitions or {}
    )
    trees = Rule(_NO_TREES, {"variant": tuple(names), "tree_mask": [True]})
    lists = Rule(
        "decode kernels serve key_blocks with a variant", {"variant": tuple(names), "key_blocks": [True]}
    )
    return {
        name: replace(
            family, axes=(*family.axes, axis), rules=(*family.rules, trees, *[lists] * (name == "prefill"))
        )
        if names and family.takes_variants
        else family
        for name, family in families().items()
    }


def weight(family: Family, serves: Box) -> str:
    """Heavy variants need more registers than the largest tiles leave, and masking ones in the producer."""
    (name,) = serves.get("variant", [NO_VARIANT])
    definition = definitions_of(family).get(str(name))
    if definition is None:
        return NO_VARIANT
    is_heavy = (
        any(array.per == "key" for array in definition.arrays)
        or sum(tree.size for tree in (definition.score, definition.mask) if tree) > _MOST_LIGHT_TERMS
        or len(emit(definition).row) > _MOST_LIGHT_ROW_VALUES
    )
    return "heavy" if is_heavy else "masking" if definition.mask else "light"


def definitions_of(family: Family) -> Definitions:
    axis = family.axis.get("variant")
    return axis.definitions if isinstance(axis, VariantAxis) else {}
