"""A build's last step: verifies the gated kernels where this machine can, and else says how."""

import shlex
from importlib.util import find_spec
from pathlib import Path

from attngen_families.errors import UserError
from attngen_families.release import Json
from attngen_generator import machine
from attngen_generator.build import output, record
from attngen_generator.console import console, counted
from attngen_generator.deploy import verify
from attngen_generator.plan.manifest import load_manifest


def admit_gated_kernels(out: Path) -> None:
    """The library is right whatever comes of this, so nothing here fails the build."""
    with output.locked(out):  # racing builds would spoil each other's timings
        manifest = load_manifest(out)
        gated = [kernel for kernel in manifest["kernels"] if kernel["gated"]]
        if not gated:
            return
        record_path = out / record.name_in(manifest)
        cards = [card for card in machine.visible_cards() if any(card.sm == k["sm"] for k in gated)]
        if not cards and not record.judged(record_path):
            sms = " or ".join(dict.fromkeys(f"SM{kernel['sm']}" for kernel in gated))
            _advise(out, gated, f"No {sms} card is visible.", device=0)
        for name, sm in dict.fromkeys((card.name, card.sm) for card in cards):
            judged = record.judged(record_path)
            if pending := [k for k in gated if k["sm"] == sm and (k["name"], name) not in judged]:
                _verify_on_one_of([card for card in cards if card.name == name], out, pending)


def _verify_on_one_of(cards: list[machine.Card], out: Path, kernels: list[Json]) -> None:
    if not find_spec("torch"):
        _advise(out, kernels, "torch is not installed.", cards[0].ordinal)
        return
    console.print(f"Verifying {counted(len(kernels), 'gated kernel')} on {cards[0].name}.")
    names = [kernel["name"] for kernel in kernels]
    for card in cards:
        verification = verify.Verification(
            out,
            names,
            verify.USUAL_SECONDS,
            lambda result: console.print(str(result)),
            verify.BYTES_PER_JOB,
        )
        try:
            report = verification.run(verify.worker_command(f"cuda:{card.ordinal}"), jobs=1)
        except UserError as error:
            obstacle = str(error)
            continue
        admitted = sum(result.is_faster for result in report.results.values())
        warning = "" if report.passed else "Warning: some gated kernels failed, as shown above. "
        others = " Portable kernels serve the others' calls." if admitted < len(kernels) else ""
        console.print(f"{warning}Admitted {admitted} of {len(kernels)}.{others}")
        return
    _advise(out, kernels, obstacle, cards[0].ordinal)


def _advise(out: Path, kernels: list[Json], obstacle: str, device: int) -> None:
    command = ["gen-kernels", "verify", "--out", str(out), *(["--device", str(device)] if device else [])]
    for backend in dict.fromkeys(kernel["backend"] for kernel in kernels):
        command += ["-k", f"*_{backend}*"]
    console.print(
        f"Held back until verified: {counted(len(kernels), 'kernel')}. {obstacle}\n"
        f"To admit those that are right and faster, run this on the card: {shlex.join(command)}"
    )
