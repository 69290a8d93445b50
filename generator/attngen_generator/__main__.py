"""The gen-kernels command."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from attngen_generator import _build, _explain, _machine, _paths, _report, _selection, _tools
from attngen_generator._console import console
from attngen_generator._errors import UserError
from attngen_generator._family import BACKENDS
from attngen_generator._version import __version__

__all__ = ["main"]

_Words = tuple[str, ...]
_LIST_ITEMS = {"--only": r"\w[\w-]*=.*", "--sm": r"(?i)(sm_?)?\d[\w.,]*"}
_FOLDER = click.Path(file_okay=False, path_type=Path)
_BACKEND = click.Choice(BACKENDS[1:], case_sensitive=False)


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ("-h", "--help", "--version")):
            args = ["build", *args]
        return super().parse_args(ctx, _repeat_list_options(args))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(str(error)) from None

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = [option.get_help_record(ctx) for option in self.commands["build"].params]
        with formatter.section("Options of build"):
            formatter.write_dl([record for record in records if record])


def _repeat_list_options(args: list[str]) -> list[str]:
    """Lets `--only a=1 b=2` and `--sm 90 100` stand for the option given twice."""
    result: list[str] = []
    for word in args:
        option = result[-2] if len(result) >= 2 else ""
        if option in _LIST_ITEMS and re.fullmatch(_LIST_ITEMS[option], word):
            result.append(option)
        result.append(word)
    return result


def _selection_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--sm",
            multiple=True,
            metavar="SM,...",
            help="Such as 90,100. Default: the spec's, or else the visible GPUs'.",
        ),
        click.option(
            "--spec",
            default="default",
            metavar="FILE",
            help="A spec file. Default: the shipped one, with every feature.",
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
            type=_BACKEND,
            help="Use this back end wherever it exists. May be repeated.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group("gen-kernels", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Turn a YAML matrix of attention variants into a CUDA library. The default command is build."""


@main.command("build")
@_selection_options
@click.option(
    "--out",
    type=_FOLDER,
    default=_paths.default_out,
    help="Default: ~/.cache/attngen/library, where `import attngen` looks.",
)
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Default: as many as cores and memory allow.")
@click.option(
    "--nvcc", type=click.Path(path_type=Path), help="Default: from CUDA_HOME, PATH or NVIDIA's wheels."
)
@click.option("--generate-only", is_flag=True, help="Write a CMake project, print its folder, and stop.")
@click.option("--strict", is_flag=True, help="Fail if a kernel spills registers or has serialised wgmma.")
@click.option(
    "--max-size",
    type=click.FloatRange(min=0),
    default=1000,
    metavar="MB",
    help="Fail if the library is larger. Default: 1000.",
)
def _build_command(
    sm: _Words,
    spec: str,
    only: _Words,
    backend: _Words,
    out: Path,
    jobs: int | None,
    nvcc: Path | None,
    generate_only: bool,
    strict: bool,
    max_size: float,
) -> None:
    """Generate the sources and compile the library."""
    plan = _selection.plan_for(spec, sm, only, backend)
    console.print(_report.summary(plan))
    if generate_only:
        click.echo(_build.generate(plan, out))
    else:
        limits = _build.Limits(jobs or _machine.job_count(), max_size, strict)
        _build.build(plan, out, _tools.find(nvcc, plan.sms), limits)


@main.command("plan")
@_selection_options
@click.option("--json", "as_json", is_flag=True, help="Print all of it, for programs.")
def _plan_command(sm: _Words, spec: str, only: _Words, backend: _Words, as_json: bool) -> None:
    """Show what is covered, by which kernel, and what is dropped."""
    plan = _selection.plan_for(spec, sm, only, backend)
    click.echo(json.dumps(_report.as_json(plan)) if as_json else _report.text(plan))


@main.command("explain")
@click.argument("call", nargs=-1, metavar="[FAMILY] AXIS=VALUE...")
@click.option("--sm", help="The card. Default: the library's only SM, or else the visible GPU.")
@click.option("--backend", type=_BACKEND, help="The back end that the call forces.")
@click.option(
    "--out", "--library", type=_FOLDER, help="The library. Default: the one that `import attngen` takes."
)
def _explain_command(call: _Words, sm: str | None, backend: str | None, out: Path | None) -> None:
    """Say which kernel a call gets, or which spec entry is missing.

    For example: gen-kernels explain prefill sm=90 dtype=bf16 head_dim=128 mask=causal

    Needs no GPU. The exit status is 1 if the call has no kernel.
    """
    folder = out or _paths.library_in_use()
    answer = _explain.explain(folder, [*call, f"sm={sm}"] if sm else call, backend or "any")
    click.echo(answer.text)
    if not answer.found:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
