"""Libraries that can train. A process holds one library, so their tests run in one of their own."""

import os
from pathlib import Path

from tests.families.attention.own_library import build

SAMPLE = Path(__file__).with_name("sample.yaml")


def whole(sm):
    """ATTNGEN_TRAINING_LIBRARY if it is set, and else a build of the spec `training`."""
    return Path(os.environ.get("ATTNGEN_TRAINING_LIBRARY") or build("training", sm, "training"))


def sample():
    return build(SAMPLE, 90, "training-sample", "--strict")
