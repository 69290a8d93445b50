"""The command gen-kernels tune."""

from pathlib import Path

import click

from attngen_families.errors import UserError
from attngen_generator import machine, paths
from attngen_generator.build import tools
from attngen_generator.cli.options import (
    FOLDER,
    Choice,
    Words,
    device_option,
    nvcc_option,
    selection_options,
    timeout_option,
)
from attngen_generator.console import console, counted
from attngen_generator.spec import tuning_table
from attngen_generator.tune import building, trials
from attngen_generator.tune.outcome import Outcome
from attngen_generator.tune.trials import worker_command


@click.command("tune")
@selection_options
@click.option(
    "--table",
    "table_path",
    type=click.Path(dir_okay=False, path_type=Path),
    default="tuning.yaml",
    help="Where the winners go. Its rows for other kernels are kept. Default: tuning.yaml.",
)
@click.option(
    "--out",
    type=FOLDER,
    default=lambda: paths.default_out().with_name("tuning"),
    help="The folder of the candidates. Default: ~/.cache/attngen/tuning.",
)
@click.option(
    "-k", "--kernel", "patterns", multiple=True, metavar="PATTERN", help="Only these, such as '*_lean'."
)
@click.option("--candidates", type=click.IntRange(min=1), default=12, help="For each kernel. Default: 12.")
@click.option("--build-only", is_flag=True, help="Build the candidates, and stop. Needs no GPU.")
@click.option("--time-only", is_flag=True, help="Time the candidates in --out. Needs no compiler.")
@click.option("-j", "--jobs", type=click.IntRange(min=1), help="Compilers at once.")
@nvcc_option
@device_option
@timeout_option
def tune(
    choice: Choice,
    table_path: Path,
    out: Path,
    patterns: Words,
    candidates: int,
    build_only: bool,
    time_only: bool,
    jobs: int | None,
    nvcc: Path | None,
    device: int,
    timeout: float,
) -> None:
    """Find faster tiles for this machine's GPU, and write them as a tuning table."""
    if build_only and time_only:
        raise UserError("Give --build-only or --time-only. With neither, both steps run.")
    if time_only and (patterns or any(vars(choice).values())):
        raise UserError(
            "--time-only takes the candidates in --out as they are. Choose kernels when building."
        )
    # What could stop the second step is found before the first, which may take long.
    command = [] if build_only else worker_command(f"cuda:{device}")
    earlier = {} if build_only else _earlier_rows(table_path)
    if not time_only:
        plan, subjects = building.tunable_part(choice.plan(), patterns)
        building.build(
            plan, subjects, candidates, out, tools.find(nvcc, plan.sms), jobs or machine.job_count()
        )
    if not build_only:
        _time(out, command, timeout, earlier, table_path)


def _time(
    out: Path, command: list[str], seconds: float, rows: dict[str, tuning_table.Row], path: Path
) -> None:
    outcomes: list[Outcome] = []

    def record(outcome: Outcome) -> None:
        nonlocal rows
        outcomes.append(outcome)
        rows = outcome.applied_to(rows)
        tuning_table.write(rows, path)  # after each kernel, so that an interrupted run keeps its winners
        click.echo(outcome)

    trials.run(out, command, seconds, record)
    winners = sum(outcome.winner is not None for outcome in outcomes)
    console.print(f"Found faster tiles for {winners} of {counted(len(outcomes), 'kernel')}.")
    if rows:
        console.print(
            f"{path} has {counted(len(rows), 'row')}. Name it under 'tuning' in a spec, or with --tuning."
        )
    if failed := sum(bool(outcome.fault) for outcome in outcomes):
        raise UserError(f"{counted(failed, 'kernel')} failed with the tiles in use, as shown above.")


def _earlier_rows(path: Path) -> dict[str, tuning_table.Row]:
    if not path.parent.is_dir():
        raise UserError(f"There is no folder {path.parent} for --table.")
    try:
        rows = tuning_table.read(path) if path.exists() else {}
    except UserError as error:
        raise UserError(f"--table would replace a file that is no tuning table. {error}") from None
    if path.exists() and tuning_table.HEADER.encode() not in path.read_bytes():
        raise UserError(
            f"--table would replace {path}, which gen-kernels did not write. Name another file, or allow it "
            f"with the first line '{tuning_table.HEADER}'"
        )
    return rows
