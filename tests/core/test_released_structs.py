"""A field is easily moved in a declaration, but its C struct may only grow at its end."""

import runpy
from pathlib import Path

import yaml
from tests.support.paths import ROOT

RELEASED = yaml.safe_load(Path(__file__).with_name("released_structs.yaml").read_bytes())


def test_released_fields_keep_their_offsets_and_new_ones_start_past_the_padding(library_dir):
    facts = runpy.run_path(ROOT / "scripts/compare_builds.py")["Build"](library_dir).c_interface()
    for struct, released in RELEASED.items():
        fields = {
            name.partition(".")[2]: int(fact.rpartition(" at ")[2])
            for name, fact in facts.items()
            if name.startswith(f"{struct}.")
        }
        older = {name: offset for name, offset in fields.items() if offset < released["sizeof"]}
        assert older | {"sizeof": released["sizeof"]} == released, struct
