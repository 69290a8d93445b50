"""Builds the tiles of other cards for an H100, a library for each spec in cards/.

python tests/support/other_cards_libraries.py OUT [OPTION ...]
"""

import subprocess
import sys
from pathlib import Path

SPECS = {sm: Path(__file__).parent / f"cards/sm{sm}.yaml" for sm in (80, 120)}


def build(sm, out, *options):
    command = [sys.executable, "-m", "attngen_generator", "--spec", SPECS[sm], "--out", Path(out, f"sm{sm}")]
    subprocess.run([*command, "--sm=90", "--backend=portable", f"--tiles-of={sm}", *options], check=True)


if __name__ == "__main__":
    for sm in SPECS:
        build(sm, *sys.argv[1:])
