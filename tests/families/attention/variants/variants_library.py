"""The library of variants.yaml. A process holds one library, so its tests run in one of their own."""

import os
from pathlib import Path

from tests.families.attention import own_library

SPEC = Path(__file__).with_name("variants.yaml")


def library(sm):
    """ATTNGEN_VARIANTS_LIBRARY if it is set, and else a build."""
    return Path(os.environ.get("ATTNGEN_VARIANTS_LIBRARY") or own_library.build(SPEC, sm, "variants"))


def run_tests(path, sm):
    own_library.run_tests(library(sm), path)
