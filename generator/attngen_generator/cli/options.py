"""Options that several commands share."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from attngen_families.family import BACKENDS
from attngen_generator.deploy import verify
from attngen_generator.plan import selection
from attngen_generator.plan.planner import Plan
from attngen_generator.spec.models import Model, read_model

Words = tuple[str, ...]
Command = Callable[..., None]

FOLDER = click.Path(file_okay=False, path_type=Path)
BACKEND = click.Choice(BACKENDS[1:], case_sensitive=False)

nvcc_option = click.option(
    "--nvcc", type=click.Path(path_type=Path), help="Default: from CUDA_HOME, PATH or NVIDIA's wheels."
)
device_option = click.option(
    "--device", type=click.IntRange(min=0), default=0, help="Which visible GPU. Default: 0."
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=verify.USUAL_SECONDS,
    metavar="SECONDS",
    help=f"After which a kernel counts as hung. Default: {verify.USUAL_SECONDS}.",
)

_SELECTION = [
    click.option(
        "--sm",
        multiple=True,
        metavar="SM,...",
        help="Such as 90,100. Default: the spec's, or else the visible GPUs'.",
    ),
    click.option(
        "--spec",
        metavar="FILE",
        help="A spec file, or a shipped spec: default or full. Default: default.",
    ),
    click.option(
        "--model",
        "models",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="CONFIG ...",
        help="In place of a spec, the least that serves these models: each a config.json or its folder.",
    ),
    click.option(
        "--with",
        "additions",
        multiple=True,
        metavar="AXIS=VALUE ...",
        help="Add to what the models need, such as kv_dtype=fp8 tree_mask=true family=merge.",
    ),
    click.option(
        "--write-spec",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Save the spec that --model derives.",
    ),
    click.option(
        "--only",
        multiple=True,
        metavar="AXIS=VALUE ...",
        help="Keep these variants alone, such as dtype=bf16 head_dim=64,128 family=prefill.",
    ),
    click.option(
        "--backend",
        multiple=True,
        type=BACKEND,
        help="Use this back end wherever it exists. May be repeated.",
    ),
    click.option(
        "--tuning",
        multiple=True,
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A table from `gen-kernels tune`, whose rows replace the spec's. May be repeated.",
    ),
    click.option(
        "--tiles-of", metavar="SM", help="Take the tiles of this SM, to verify them on another card."
    ),
]


@dataclass(frozen=True)
class Choice:
    """The options that choose what to build."""

    sm: Words
    spec: str | None
    models: tuple[Path, ...]
    additions: Words
    write_spec: Path | None
    only: Words
    backend: Words
    tuning: tuple[Path, ...]
    tiles_of: str | None

    @functools.cached_property
    def read_models(self) -> list[Model]:
        return list(map(read_model, self.models))

    def plan(self) -> Plan:
        with selection.chosen_spec(self.spec, self.read_models, self.additions, self.write_spec) as name:
            return selection.plan_for(name, self.sm, self.only, self.backend, self.tuning, self.tiles_of)


def selection_options(command: Command) -> Command:
    """Adds the options that choose what to build, and gives the command their Choice."""

    @functools.wraps(command)
    def chosen(**options: Any) -> None:
        choice = Choice(*(options.pop(field.name) for field in fields(Choice)))
        command(choice, **options)

    decorated: Command = chosen
    for option in reversed(_SELECTION):
        decorated = option(decorated)
    return decorated
