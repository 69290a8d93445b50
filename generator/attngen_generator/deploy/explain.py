"""Says which kernel a described call gets from a built library, and why."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from attngen_families import regions, release
from attngen_families.axes import SM, Axis, HeadDim, Value, Variant, spell
from attngen_families.errors import UserError, quote, suggest
from attngen_families.family import Family
from attngen_families.registry import families
from attngen_families.release import Json
from attngen_generator.deploy.dispatch import Answer, Table
from attngen_generator.plan.manifest import describe_family
from attngen_generator.plan.selection import default_sms, read_assignments
from attngen_generator.spec.variants.axis import families_with


def explain(folder: Path, words: Sequence[str], backend: str) -> Answer:
    named = [f"family={word}" if index == 0 and "=" not in word else word for index, word in enumerate(words)]
    texts = read_assignments(named)
    names = Axis("family", tuple(families()))
    name = str(_one_value(names, texts.pop("family", ["prefill"])))
    table = Table(folder)
    family = families_with(table.manifest["variants"])[name]
    if table.manifest["families"].get(name) != describe_family(family):
        raise UserError(str(release.of_another_interface(folder, table.manifest)))
    variant = _read_variant(family, texts, table.manifest)

    heading = f"{family.name}: " + " ".join(f"{axis}={spell(value)}" for axis, value in variant.items())
    for rule in family.rules:
        if regions.overlaps(regions.box_of(variant), rule.when):
            return Answer(False, f"{heading}\nNo kernel can serve this call: {rule.why}.")
    found, text = table.dispatch(family.name, variant, backend)
    lines = list(_reasons(family, text, variant, table.manifest["kernels"])) if found else [text]
    with table.as_if_verified():
        preferred = table.dispatch(family.name, variant, backend).text
    if found and preferred != text:
        gated = next(kernel["backend"] for kernel in table.manifest["kernels"] if kernel["name"] == preferred)
        lines.append(table.dispatch(family.name, variant, gated).text)
    return Answer(found, "\n".join([heading, *lines]))


def _read_variant(family: Family, texts: dict[str, list[str]], manifest: Json) -> Variant:
    for name in texts.keys() - family.axis.keys():
        raise UserError(f"{quote(name)} is not an axis of {family.name}. {suggest(name, family.axis)}")
    variant = {}
    for name, axis in family.axis.items():
        if name in texts:
            variant[name] = _one_value(axis, texts[name])
        elif axis is SM:
            variant[name] = (
                manifest["sms"][0] if len(manifest["sms"]) == 1 else SM.in_order(default_sms())[-1]
            )
        elif axis.default:
            variant[name] = axis.default[0] if axis.usual is None else axis.usual
        else:
            example = spell(axis.usual or axis.values[0])
            raise UserError(f"The call needs a {name}. Add one, such as {name}={example}.")
    return variant


def _one_value(axis: Axis, texts: list[str]) -> Value:
    if len(texts) != 1:
        raise UserError(f"A call has one {axis.name}, and {len(texts)} were given.")
    return axis.parse(texts[0])


def _reasons(family: Family, name: str, variant: Variant, kernels: list[Json]) -> Iterator[str]:
    chosen = next(kernel for kernel in kernels if kernel["name"] == name)
    yield f"Kernel: {name}"
    yield "  " + ", ".join(f"{field} {spell(value)}" for field, value in chosen["tiles"].items())
    yield f"  {chosen['registers']} registers, {chosen['spill_bytes']} bytes spilled"
    # Its rivals are the kernels that differ from it only in what they compile in.
    compiled = [axis.name for axis in family.axes if axis.compiled and axis.name in variant]
    for kernel in kernels:
        alike = all(kernel[key] == chosen[key] for key in ("family", "sm", "backend"))
        if (
            kernel is not chosen
            and alike
            and all(kernel["serves"][a] == chosen["serves"][a] for a in compiled)
        ):
            unmet = [
                f"{axis}={spell(value)}"
                for axis, value in variant.items()
                if axis != "sm" and not isinstance(value, HeadDim) and value not in kernel["serves"][axis]
            ]
            reason = f"does not serve {' '.join(unmet)}" if unmet else "could serve it, but is more general"
            yield f"Not {kernel['name']}: it {reason}."
