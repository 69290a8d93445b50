"""The launches of MLA's longer calls, on the fake driver."""

import pytest
import torch
from tests.support.fake_gpu import clean_driver, events, ints, zeros  # noqa: F401

from attngen import mla
from attngen.compat import flash_mla

PAGED = {"cache": zeros(4, 64, 1, 576), "page_table": ints([[0, 1], [2, 3]]), "kv_lens": ints([90, 70])}


def last_words():
    return [name.rpartition("_")[2] for name, *_ in events("launch")]


def test_shared_prefixes_are_packed_in_place_of_a_schedule():
    mla.decode(zeros(2, 1, 16, 576), **PAGED, scale=0.1, causal=True, shared_prefixes=ints([[0, 256]] * 2))
    assert last_words() == ["claims", "packs", "prefixes", "combine"]


@pytest.mark.parametrize("is_invariant", [False, True])
def test_an_invariant_sparse_call_has_no_parts_to_join(is_invariant):
    call = zeros(1, 1, 16, 576), PAGED["cache"], None, None, 512, flash_mla.FlashMLASchedMeta()
    flash_mla.flash_mla_with_kvcache(*call, indices=ints([[[0] * 2048]]), enable_batch_invariant=is_invariant)
    assert last_words() == ["rope64"] + ["combine"] * (not is_invariant)


@pytest.mark.parametrize(
    ("heads", "entry"), [(16, "narrow"), (17, "transposed"), (32, "transposed"), (33, "rope64")]
)
def test_few_heads_over_a_packed_cache_get_a_tile_of_their_own(heads, entry):
    mla.sparse(
        zeros(1, 1, heads, 576), zeros(4, 64, 1, 656, dtype=torch.uint8), ints([[[0] * 64]]), scale=0.1
    )
    assert last_words()[0] == entry


@pytest.mark.parametrize("out", [None, zeros(2, 41, 2, 128)[:, :40]])
def test_each_round_of_a_prefill_loads_and_accumulates(out):
    tokens = zeros(2, 40, 2, 192), zeros(2, 40, 512), zeros(2, 40, 64)
    mla.prefill(*tokens, zeros(512, 512), **PAGED, scale=0.1, budget=128, out=out)
    assert [word for word in last_words() if word in ("load", "accumulate")] == ["load", "accumulate"] * 2
