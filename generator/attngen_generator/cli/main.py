"""The gen-kernels command."""

import functools
import json
import re
from pathlib import Path
from typing import Any

import click

from attngen_families import release
from attngen_families.errors import UserError
from attngen_generator import machine, paths
from attngen_generator.build import builder, tools
from attngen_generator.cli import report
from attngen_generator.cli.options import (
    BACKEND,
    FOLDER,
    Choice,
    Words,
    device_option,
    nvcc_option,
    selection_options,
    timeout_option,
)
from attngen_generator.cli.tune import tune
from attngen_generator.console import console
from attngen_generator.deploy import admission, explain, verify, wheel
from attngen_generator.plan import support
from attngen_generator.plan.manifest import load_manifest
from attngen_generator.spec import schema

__all__ = ["main"]

_ASSIGNMENT = r"\w[\w-]*=.*"
_LIST_ITEMS = {
    "--only": _ASSIGNMENT,
    "--with": _ASSIGNMENT,
    "--sm": r"(?i)(sm_?)?\d[\w.,]*",
    "--model": r"[^-].*",
}

_library_option = click.option(
    "--out", "--library", type=FOLDER, help="The library. Default: the one that `import attngen` takes."
)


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
        except UserError as error:
            raise click.ClickException(str(error)) from None
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            raise click.ClickException(message) from None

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


@click.group("gen-kernels", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(release.__version__)
def main() -> None:
    """Turn a YAML matrix of attention variants into a CUDA library. The default command is build."""


@main.command("build")
@selection_options
@click.option(
    "--out",
    type=FOLDER,
    default=paths.default_out,
    help="Default: ~/.cache/attngen/library, where `import attngen` looks.",
)
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Default: as many as cores and memory allow.")
@nvcc_option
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
    choice: Choice,
    out: Path,
    jobs: int | None,
    nvcc: Path | None,
    generate_only: bool,
    strict: bool,
    max_size: float,
) -> None:
    """Generate the sources and compile the library."""
    plan = choice.plan()
    console.print(report.summary(plan))
    if generate_only:
        click.echo(builder.generate(plan, out))
    else:
        limits = builder.Limits(jobs or machine.job_count(), max_size, strict)
        builder.build(plan, out, tools.find(nvcc, plan.sms), limits)
        if out == paths.default_out() and release.is_prebuilt(paths.library_in_use()):
            console.print("Warning: `import attngen` prefers the installed attngen-kernels. Uninstall that.")
        admission.admit_gated_kernels(out)


@main.command("plan")
@selection_options
@click.option("--json", "as_json", is_flag=True, help="Print all of it, for programs.")
def _plan_command(choice: Choice, as_json: bool) -> None:
    """Show what is covered, by which kernel, and what is dropped."""
    plan = choice.plan()
    if as_json:
        click.echo(json.dumps(report.as_json(plan)))
    else:
        click.echo("\n".join([report.text(plan), *report.layers(plan, choice.read_models)]))


@main.command("explain")
@click.argument("call", nargs=-1, metavar="[FAMILY] AXIS=VALUE...")
@click.option("--sm", help="The card. Default: the library's only SM, or else the visible GPU.")
@click.option("--backend", type=BACKEND, help="The back end that the call forces.")
@_library_option
def _explain_command(call: Words, sm: str | None, backend: str | None, out: Path | None) -> None:
    """Say which kernel a call gets, or which spec entry is missing.

    For example: gen-kernels explain prefill sm=90 dtype=bf16 head_dim=128 mask=causal

    Needs no GPU. The exit status is 1 if the call has no kernel.
    """
    folder = out or paths.library_in_use()
    answer = explain.explain(folder, [*call, f"sm={sm}"] if sm else call, backend or "any")
    click.echo(answer.text)
    if not answer.found:
        raise SystemExit(1)


@main.command("support")
@selection_options
def _support_command(choice: Choice) -> None:
    """Print what a spec supports, as Markdown tables."""
    click.echo(support.tables(choice.plan()))


@main.command("schema")
def _schema_command() -> None:
    """Print the JSON Schema of specs, for editors."""
    click.echo(json.dumps(schema.for_editors(), indent=1))


@main.command("wheel")
@click.option(
    "--out",
    "--library",
    type=FOLDER,
    default=paths.built_library,
    help="The library. Default: ATTNGEN_LIBRARY, or else where gen-kernels builds.",
)
@click.option("-w", "--wheel-dir", type=FOLDER, default=".", help="Default: the current folder.")
@click.option(
    "--max-size",
    type=click.FloatRange(min=0),
    default=30,
    metavar="MB",
    help="Fail if the wheel is larger. Default: 30.",
)
def _wheel_command(out: Path, wheel_dir: Path, max_size: float) -> None:
    """Pack a built library as the wheel attngen-kernels, and print its path."""
    click.echo(wheel.pack(out, wheel_dir, max_size))


@main.command("verify")
@_library_option
@device_option
@click.option("-k", "--kernel", multiple=True, metavar="PATTERN", help="Only these, such as 'decode_*'.")
@timeout_option
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Kernels checked at once. Default: up to 4.")
@click.option("--json", "as_json", is_flag=True, help="Print the report for programs.")
def _verify_command(
    out: Path | None, device: int, kernel: Words, timeout: float, jobs: int | None, as_json: bool
) -> None:
    """Run every kernel on this machine's GPU against the reference.

    Needs torch, but no compiler. The exit status is 1 if a kernel fails, hangs or crashes.
    """
    verification = verify.Verification(
        out or paths.library_in_use(), kernel, timeout, functools.partial(click.echo, err=as_json)
    )
    jobs = jobs or min(verify.USUAL_JOBS, machine.job_count())
    found = verification.run(verify.worker_command(f"cuda:{device}"), jobs)
    click.echo(json.dumps(found.as_json()) if as_json else found.summary())
    if not found.passed:
        raise SystemExit(1)


main.add_command(tune)


@main.command("path")
def _path_command() -> None:
    """Print the folder of the library in use, for CMAKE_PREFIX_PATH."""
    folder = paths.library_in_use().absolute()
    load_manifest(folder)
    click.echo(folder)
