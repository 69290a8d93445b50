"""What users wrote for an earlier release still opens whole. The files in released/ never change."""

import json
from pathlib import Path

import pytest
import yaml
from tests.support.generator_helpers import gen_kernels

from attngen_generator import paths
from attngen_generator.plan import tiles

RELEASE = Path(__file__).parent / "released/0.1.0"


def plan(spec, *options):
    result = gen_kernels("plan", "--json", "--spec", RELEASE / spec, *options)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def kernels_of(plan):
    return {kernel["name"]: kernel for family in plan["families"].values() for kernel in family["kernels"]}


@pytest.fixture
def released_tiles(monkeypatch):
    monkeypatch.setattr(paths, "SPECS", RELEASE)
    tiles.tile_table.cache_clear()
    yield
    tiles.tile_table.cache_clear()


@pytest.mark.parametrize(("spec", "variants"), [("default.yaml", 259_962), ("full.yaml", 21_024_802)])
def test_a_spec_covers_what_it_did(spec, variants):
    assert plan(spec, "--sm", 90)["variant_count"] == variants


@pytest.mark.parametrize("sm", [80, 86, 90, 100, 120])
def test_tile_tables_give_every_kernel_one_of_their_rows(released_tiles, sm):
    planned = plan("default.yaml", "--sm", sm)
    assert planned["variant_count"] == 259_962
    for kernel in kernels_of(planned).values():
        if kernel["family"] in ("prefill", "decode"):
            table = RELEASE / f"tiles/{kernel['family']}_{kernel['backend']}.yaml"
            # How many blocks fit is for the card to say.
            ignored = {"when"} if sm == 90 else {"when", "blocks_per_sm"}
            rows = yaml.safe_load(table.read_text())["tiles"]
            assert any(all(kernel["tiles"][f] == row[f] for f in row.keys() - ignored) for row in rows)


def test_every_row_of_a_tuning_table_takes_effect():
    table = RELEASE / "tuning.yaml"
    part = "--only", "family=prefill,decode", "dtype=bf16", "head_dim=128"
    kernels = kernels_of(plan("default.yaml", "--sm", "80,86,90,120", "--tuning", table, *part))
    for row in yaml.safe_load(table.read_text())["kernels"]:
        assert row["tiles"].items() <= kernels[row["kernel"]]["tiles"].items()
