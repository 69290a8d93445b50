"""Reads the options that choose what to build from a spec."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from attngen_families.axes import SM, Axis, Value, normalized
from attngen_families.errors import UserError, quote, suggest
from attngen_families.family import Family
from attngen_generator import files, machine
from attngen_generator.plan.planner import Only, Plan, Selection, listed_sms, make_plan
from attngen_generator.plan.retiling import tuned, with_tiles_of
from attngen_generator.spec import tuning_table
from attngen_generator.spec.entries import Spec, load
from attngen_generator.spec.models import Model, spec_text, write_spec


@contextmanager
def chosen_spec(
    name: str | None, models: Sequence[Model], additions: Sequence[str], save_as: Path | None
) -> Iterator[str]:
    """The spec that was named, or else a file with the one that the models call for."""
    if not models:
        if additions or save_as:
            raise UserError(f"{'--with' if additions else '--write-spec'} needs --model.")
        yield "default" if name is None else name
        return
    if name is not None:
        raise UserError("Give --model or --spec. To have both, extend what --write-spec saves.")
    text = spec_text(models, read_assignments(additions))
    if save_as:
        write_spec(text, save_as)
    with TemporaryDirectory() as folder:
        derived = Path(folder, "models.yaml")
        files.write_atomically(derived, text.encode())
        yield str(derived)


def plan_for(
    spec_name: str,
    sms: Sequence[str],
    only: Sequence[str],
    backends: Sequence[str],
    tables: Sequence[Path] = (),
    tiles_of: str | None = None,
) -> Plan:
    loaded = load(spec_name)
    spec: Spec = loaded
    tuning = {
        **loaded.tuning,
        **{name: row for path in tables for name, row in tuning_table.read(path).items()},
    }
    wanted = read_assignments(only)
    if "family" in wanted:
        names = Axis("family", tuple(family.name for family in spec))
        chosen = set(map(names.parse, wanted.pop("family")))
        spec = {family: entries for family, entries in spec.items() if family.name in chosen}
    given = frozenset(map(SM.parse, _words(sms)))
    selection = Selection(
        given, given or listed_sms(spec) or default_sms(), backends, _read_only(wanted, spec)
    )
    plan = make_plan(spec, selection)
    if not plan.kernels:
        reasons = dict.fromkeys(why for part in plan.families for why in part.dropped)
        raise UserError(f"Nothing is left to build. Every variant was dropped: {'; '.join(reasons)}.")
    for name in set(backends) - {kernel.backend.name for kernel in plan.kernels}:
        raise UserError(f"--backend {name} has no kernel for these SMs and families. Leave it out.")
    return tuned(plan if tiles_of is None else with_tiles_of(plan, SM.parse(tiles_of)), tuning)


def default_sms() -> frozenset[Value]:
    visible = machine.visible_sms()
    if not visible:
        raise UserError("No GPU is visible. Name the target with --sm, such as --sm 90 for an H100.")
    if supported := frozenset(SM.values) & visible:
        return supported
    known = ", ".join(map(str, SM.values))
    raise UserError(f"The visible GPU is SM{max(visible)}. Give --sm one that attngen builds for: {known}.")


def read_assignments(texts: Iterable[str]) -> dict[str, list[str]]:
    """AXIS=VALUE[,VALUE...], where an axis may come more than once."""
    assignments: dict[str, list[str]] = defaultdict(list)
    for text in texts:
        axis, equals, values = text.partition("=")
        if not equals:
            raise UserError(f"{quote(text)} has no '='. Write AXIS=VALUE, such as head_dim=128.")
        assignments[normalized(axis)] += _words([values])
    return assignments


def _words(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        yield from re.split(r"\s*[,;]\s*|(?<=\d)\s+(?=\w)", text.strip(" [],;"))


def _read_only(wanted: dict[str, list[str]], families: Collection[Family]) -> Only:
    """An axis narrows the families that have it, and a value needs to suit just one of them."""
    only: dict[Family, dict[str, frozenset[Value]]] = defaultdict(dict)
    for name, texts in wanted.items():
        axes = {family: family.axis[name] for family in families if name in family.axis}
        if not axes:
            known = dict.fromkeys(["family", *(axis for family in families for axis in family.axis)])
            raise UserError(f"--only: {quote(name)} is not an axis. {suggest(name, known)}")
        values = frozenset(_parse_by_any(text, axes.values()) for text in texts)
        for family in axes:
            only[family][name] = values
    return only


def _parse_by_any(text: str, axes: Iterable[Axis]) -> Value:
    errors = []
    for axis in axes:
        try:
            return axis.parse(text)
        except UserError as error:
            errors.append(error)
    raise UserError(f"--only: {errors[0]}")
