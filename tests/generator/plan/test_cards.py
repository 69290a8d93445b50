"""Tiles and occupancy follow each SM, and a library serves just the cards that can run it."""

import ctypes
import re
import subprocess
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tests.support.generator_helpers import ToyProject, compiled_count, gen_kernels
from tests.support.other_cards_libraries import SPECS
from tests.support.paths import ROOT
from tests.support.probes import load_probe
from torch.cuda import _code_compatible_with_device

from attngen_families import cards
from attngen_families.cards import CARDS
from attngen_families.errors import UserError
from attngen_generator import paths
from attngen_generator.build import tools
from attngen_generator.deploy.dispatch import Table
from attngen_generator.plan.selection import plan_for
from attngen_generator.plan.tiles import fields_of, tile_table
from attngen_generator.spec import tuning_table
from attngen_generator.tune import search

DECODE = "decode_sm{}_portable_d128_bf16_kv_same_rows16"


@cache
def portable_kernels(sm, spec="full", tiles_of=None):
    return plan_for(str(spec), [str(sm)], [], ["portable"], tiles_of=tiles_of and str(tiles_of)).kernels


def named(kernels, name):
    return next(kernel for kernel in kernels if kernel.name == name)


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    steps = subprocess.run(
        [tools.find_nvcc(None, CARDS).path, "--dryrun", "-E", "-x", "cu", "/dev/null"],
        capture_output=True,
        text=True,
    )
    includes = re.search(r'INCLUDES="(-I[^"]+)"', steps.stderr)[1], f"-I{ROOT / 'templates/include'}"
    probe = load_probe("generator/plan/occupancy_probe.cpp", tmp_path_factory, *includes)
    probe.runs_on.restype = ctypes.c_bool
    return probe


def calculated(probe, sm, threads, shared_bytes, registers):
    card = CARDS[sm]
    return probe.resident_blocks(sm, card.threads, 1024 * card.shared_kb, threads, shared_bytes, registers)


@settings(max_examples=500)
@given(
    sm=st.sampled_from(list(CARDS)),
    threads=st.integers(1, 1024),
    shared_bytes=st.integers(0, 99 * 1024),
    registers=st.integers(1, 255),
)
def test_occupancy_is_what_nvidia_s_calculator_says(probe, sm, threads, shared_bytes, registers):
    block = sm, threads, shared_bytes, registers
    assert cards.resident_blocks(*block) == calculated(probe, *block)


@pytest.mark.parametrize("sm", CARDS)
def test_every_card_holds_the_blocks_that_its_scheduler_counts_on(probe, sm):
    for kernel, card_sm in product(portable_kernels(sm), cards.served_by(sm)):
        tiles = kernel.tiles_by_card[max(first for first in kernel.tiles_by_card if first <= card_sm)]
        room = calculated(probe, card_sm, tiles["threads"], tiles["shared_bytes"], 32)
        assert 1 <= tiles["blocks_per_sm"] <= room, (kernel.name, card_sm)


@pytest.mark.parametrize(("sm", "channels"), [(80, 512), (86, 320), (87, 512), (89, 320), (120, 320)])
def test_prefill_keeps_two_blocks_at_the_common_sizes(sm, channels):
    common = [k for k in portable_kernels(sm) if k.family.name == "prefill" and sum(k.size) <= channels]
    assert {kernel.tiles["blocks_per_sm"] for kernel in common} == {2}


def test_a_table_s_blocks_are_cut_to_those_that_fit(tmp_path):
    fields = {"warps": 4, "key_stages": 2, "blocks_per_sm": 3}
    tuning_table.write(
        {DECODE.format(sm): tuning_table.Row(fields) for sm in (80, 86, 90)}, tmp_path / "t.yaml"
    )
    only = ["family=decode", "dtype=bf16", "head_dim=128"]
    kernels = plan_for("default", ["80,86,90"], only, [], [tmp_path / "t.yaml"]).kernels
    for sm, blocks in {80: 2, 86: 1, 90: 3}.items():
        assert fields_of(named(kernels, DECODE.format(sm))) == fields | {"blocks_per_sm": blocks}


def test_tuning_tries_the_blocks_that_the_sm_itself_holds():
    def most_bytes(sm):
        others = search.alternatives(named(portable_kernels(sm), DECODE.format(sm)), 100)
        return max(other.tiles["blocks_per_sm"] * other.tiles["shared_bytes"] for other in others)

    assert most_bytes(86) < 100 * 1024 < most_bytes(80) < 164 * 1024


def test_a_block_of_too_many_threads_is_refused(tmp_path, monkeypatch, request):
    (tmp_path / "tiles").mkdir()
    row = "{when: {head_dim: 64}, warps: 33, key_stages: 1, blocks_per_sm: 1}"
    (tmp_path / "tiles/decode_portable.yaml").write_text(f"version: 1\ntiles: {row}")
    (tmp_path / "spec.yaml").write_text("version: 1\ndecode: {matrix: {dtype: bf16, head_dim: 64}}")
    monkeypatch.setattr(paths, "SPECS", tmp_path)
    tile_table.cache_clear()
    request.addfinalizer(tile_table.cache_clear)
    with pytest.raises(UserError, match=r"portable.yaml:2: these tiles take 1,056 threads"):
        plan_for(str(tmp_path / "spec.yaml"), ["90"], [], [])


def test_tiles_of_gives_the_other_sm_s_tiles_and_leaves_hopper_alone():
    theirs = {k.name.replace("_sm120_", "_sm90_"): k.tiles for k in portable_kernels(120, SPECS[120])}
    assert {kernel.name: kernel.tiles for kernel in portable_kernels(90, SPECS[120], 120)} == theirs
    own, borrowed = (
        plan_for(str(SPECS[120]), ["90"], ["family=prefill"], [], tiles_of=sm).kernels for sm in (None, "120")
    )
    assert [kernel.tiles for kernel in borrowed] == [kernel.tiles for kernel in own]


@pytest.mark.parametrize(
    ("options", "message"),
    [("--sm 86 --tiles-of 90", "a block for SM 86 may have 101,376"), ("--sm 90 --tiles-of 75", "not an SM")],
)
def test_tiles_that_cannot_be_borrowed_are_refused(options, message):
    result = gen_kernels("plan", "--only", "family=decode", *options.split())
    assert result.exit_code == 1 and message in result.stderr


def test_an_h100_verifies_every_set_of_tiles():
    def tile_sets(kernels):
        """Whether a kernel splits keys, and the bounds on linear_step's registers, change no size."""
        alike = dict.fromkeys(("splits_keys", "draft_blocks", "ragged_blocks"), 0)
        return {(k.family.name, tuning_table.spelled({**k.tiles, **alike})) for k in kernels}

    borrowed = [kernel for sm, spec in SPECS.items() for kernel in portable_kernels(90, spec, sm)]
    verified = tile_sets([*portable_kernels(90), *borrowed])
    assert tile_sets(kernel for sm in CARDS for kernel in portable_kernels(sm)) - verified == set()


def test_the_generator_and_the_library_agree_with_torch_on_which_cards_run_a_cubin(probe):
    for kernel_sm, card_sm in product(CARDS, [*CARDS, 75, 101, 110]):
        expected = _code_compatible_with_device(card_sm, kernel_sm)
        assert cards.runs_on(kernel_sm, card_sm) == probe.runs_on(kernel_sm, card_sm) == expected


class Kernel(ctypes.Structure):
    """The start of templates/host/kernel.h's."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int) for name in ("index", "backend", "sm")),
        ("tiles", ctypes.POINTER(ctypes.c_int)),
    )

    @property
    def blocks_per_sm(self):
        return self.tiles[2]


def toy_with(folder, shape, sms):
    toy = ToyProject(folder)
    family = folder / "families/attngen_families/toys/toy.py"
    family.write_text(family.read_text().replace("threads=1024", shape))
    toy.set_spec("toy: {matrix: {dtype: bf16}}")
    return toy, lambda: toy.build("--sm", sms)


def test_a_library_for_80_counts_each_card_s_blocks_and_sends_87_to_its_own_build(tmp_path, monkeypatch):
    toy, build = toy_with(tmp_path, "threads=128, shared_bytes=70_000, blocks_per_sm=3", "80,100")
    toy.lend_interface(monkeypatch)
    assert compiled_count(build()) == 3
    found = {
        sm: Kernel.from_address(toy.library().attngen_toy_kernel(True, 2, False, sm))
        for sm in (80, 86, 89, 90)
    }
    assert {sm: kernel.blocks_per_sm for sm, kernel in found.items()} == {80: 2, 86: 1, 89: 1, 90: 3}
    assert (found[86].name, found[86].index) == (found[80].name, found[80].index)

    def miss(sm):
        return Table(toy.out).dispatch("toy", {"sm": sm, "dtype": "bf16", "width": 2, "negate": False}).text

    assert "built for SM 80,90,100. Run `gen-kernels --sm 87`" in miss(87)
    assert "attngen has no toy kernels for SM101." in miss(101)


@pytest.mark.parametrize(
    ("shape", "bounds", "body", "message"),
    [
        (
            "threads=128, shared_bytes=40_000, blocks_per_sm=2",
            "128",
            "__shared__ volatile int held[4096]; held[threadIdx.x] = 1; *out = held[*out];",
            "has blocks_per_sm 2, and SM 86 has room for 1: each takes 56,384 bytes",
        ),
        (
            "threads=512, blocks_per_sm=3",
            "512, 1",
            "int held[64]; for (int i = 0; i < 64; ++i) held[i] = out[i];"
            "for (int i = 0; i < 64; ++i) out[i] = held[63 - i];",
            "has blocks_per_sm 3, and SM 90 has room for 1: each takes 0 bytes",
        ),
        ("threads=1024", "1024, 2", "*out = 1;", "has launch bounds for more threads than SM 86 holds"),
    ],
    ids=["static shared memory", "registers", "threads"],
)
def test_a_kernel_that_does_not_fit_once_compiled_fails_the_build(tmp_path, shape, bounds, body, message):
    toy, build = toy_with(tmp_path, shape, "86")
    source = f'extern "C" __global__ void __launch_bounds__({bounds}) NAME(volatile int* out) {{ {body} }}'
    Path(tmp_path, "templates/toy/kernel.cu.j2").write_text(source.replace("NAME", "{{ name }}"))
    result = build()
    assert result.returncode == 1 and message in result.stderr, result.stderr
    assert not (toy.out / "manifest.json").exists()
