"""Descales, and lengths and indices that the drop-ins work on before a kernel sees them."""

import pytest
import torch

from attngen import mla
from attngen.compat._flash import latent
from attngen.compat.flash_attn_interface import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

FP8 = torch.float8_e4m3fn
SMALLEST, LARGEST = -(2**31), 2**31 - 1


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("qv", [None, randn(2, 5, 4, 256)], ids=["plain", "qv"])
def test_descales_of_16_bit_tensors_are_ignored(qv):
    q, k, v = randn(2, 5, 4, 64), randn(2, 9, 2, 64), randn(2, 9, 2, 256)
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((2, 2), 3.0))
    assert torch.equal(flash_attn_func(q, k, v, qv=qv, **descales), flash_attn_func(q, k, v, qv=qv))


@pytest.mark.parametrize("table", [None, ints([[0], [1]])], ids=["rows", "pages"])
def test_new_keys_for_an_fp8_cache_are_divided_by_their_descales(table):
    q, (k, v) = randn(2, 5, 4, 64), randn(2, 2, 5, 2, 64).to(FP8).bfloat16()
    k_descale, v_descale = torch.tensor([[[0.25, 0.5], [0.125, 1]], [[0.5, 0.125], [0.25, 0.5]]])
    caches = torch.zeros(2, 2, 16, 2, 64, dtype=FP8)
    descales = {"q_descale": 3 * k_descale, "k_descale": k_descale, "v_descale": v_descale}
    out = flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, page_table=table, **descales)
    assert torch.equal(caches[0, :, :5].float() * k_descale[:, None, :, None], k.float())
    assert torch.equal(out, flash_attn_func(q, k, v))
    with pytest.raises(ValueError, match=r"k_descale must be float32 \[2, 2\]"):
        flash_attn_with_kvcache(q, *caches, page_table=table, k_descale=torch.ones(2, 4))


@pytest.mark.parametrize("has_qv", [False, True])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("cache_batch_idx", ints([0, row])) for row in (-1, 2, SMALLEST, LARGEST)),
        *(("cache_seqlens", ints([3, length])) for length in (31, LARGEST)),
        *(("cache_leftpad", ints([0, start])) for start in (-1, SMALLEST)),
        *(("page_table", ints([[0, 1], [page, 3]])) for page in (-1, 4, 2**28, SMALLEST)),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_and_nothing_is_cached(name, value, has_qv):
    caches = randn(4, 16, 1, 64), randn(4, 16, 1, 256)
    before = [cache.clone() for cache in caches]
    given = {
        "cache_seqlens": ints([3, 9]),
        "cache_leftpad": ints([0, 1]),
        "page_table": ints([[0, 1], [2, 3]]),
    }
    given |= {name: value, "qv": randn(2, 2, 4, 256) if has_qv else None}
    with pytest.raises(ValueError, match=r"page|kv_lens|kv_starts"):
        flash_attn_with_kvcache(randn(2, 2, 4, 64), *caches, randn(2, 2, 1, 64), randn(2, 2, 1, 256), **given)
    assert all(map(torch.equal, caches, before))


def ragged_qv(**options):
    tensors = randn(4, 4, 64), randn(30, 1, 64), randn(30, 1, 256)
    offsets = {"cu_seqlens_q": ints([0, 1, 3]), "cu_seqlens_k": ints([0, 9, 30])}
    return flash_attn_varlen_func(*tensors, qv=randn(4, 4, 256), **offsets | options)


def test_qv_keeps_the_keys_past_a_max_seqlen_k_that_is_too_small(monkeypatch):
    expected = ragged_qv(max_seqlen_k=21)
    assert torch.equal(ragged_qv(max_seqlen_k=4), expected)
    assert not expected[3].any()  # which no sequence has

    monkeypatch.setattr(latent, "_CHEAP_TABLE", 8)
    assert torch.equal(ragged_qv(max_seqlen_k=21), expected)
    with pytest.raises(ValueError, match="kv_lens"):
        ragged_qv(max_seqlen_k=4)


@pytest.mark.parametrize(
    "changes",
    [{"seqused_k": ints([10, 5])}, {"cu_seqlens_k": ints([-1, 9, 30])}, {"cu_seqlens_k": ints([0, 9, 31])}],
)
def test_qv_reads_no_other_sequence_s_keys(changes):
    with pytest.raises(ValueError, match="page_table"):
        ragged_qv(**changes)


@pytest.mark.parametrize("num_splits", [0, 1])
def test_one_split_with_qv_takes_the_schedule_of_empty_sequences(monkeypatch, num_splits):
    seen = []
    monkeypatch.setattr(latent, "run_each_kv_head", seen.append)
    tensors = randn(2, 1, 4, 64), randn(2, 900, 1, 64), randn(2, 900, 1, 256)
    flash_attn_with_kvcache(*tensors, qv=randn(2, 1, 4, 256), num_splits=num_splits)
    schedule = seen[0].get("schedule")
    assert torch.equal(schedule, mla.schedule(ints([0, 0]))) if num_splits else schedule is None
