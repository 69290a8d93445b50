"""Signatures, and what the drop-ins refuse."""

import inspect

import pytest
import torch
from tests.integrations.compat.flash_cases import MODULES, AttentionCase, CacheCase

from attngen.compat import flash_attn_interface as fa3

SCORES = "softmax_scale causal"
DESCALES = "q_descale k_descale v_descale"
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
MASK = "window_size attention_chunk softcap"
SECOND = f"dropout_p {SCORES} window_size softcap alibi_slopes deterministic return_attn_probs"
THIRD = f"{SCORES} qv {DESCALES} {MASK} num_splits pack_gqa deterministic sm_margin return_attn_probs"

POSITIONAL = {
    (2, "flash_attn_func"): f"q k v {SECOND}",
    (2, "flash_attn_qkvpacked_func"): f"qkv {SECOND}",
    (2, "flash_attn_kvpacked_func"): f"q kv {SECOND}",
    (2, "flash_attn_varlen_func"): f"q k v {RAGGED} {SECOND} block_table",
    (2, "flash_attn_varlen_qkvpacked_func"): f"qkv cu_seqlens max_seqlen {SECOND}",
    (2, "flash_attn_varlen_kvpacked_func"): f"q kv {RAGGED} {SECOND}",
    (2, "flash_attn_with_kvcache"): f"q k_cache v_cache k v {CACHE} block_table {SCORES} window_size softcap "
    "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    (3, "flash_attn_func"): f"q k v {THIRD}",
    (3, "flash_attn_varlen_func"): f"q k v {RAGGED} seqused_q seqused_k {THIRD}",
    (3, "flash_attn_qkvpacked_func"): f"qkv {SCORES} {DESCALES} {MASK} deterministic num_heads_q sm_margin "
    "return_attn_probs",
    (3, "flash_attn_with_kvcache"): f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q "
    f"cu_seqlens_k_new max_seqlen_q rotary_seqlens {DESCALES} {SCORES} {MASK} rotary_interleaved "
    "scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    (3, "flash_attn_combine"): "out_partial lse_partial out out_dtype",
    (3, "get_scheduler_metadata"): "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim "
    "cache_seqlens qkv_dtype headdim_v cu_seqlens_q cu_seqlens_k_new cache_leftpad page_size "
    "max_seqlen_k_new causal window_size attention_chunk has_softcap num_splits pack_gqa sm_margin",
}


@pytest.mark.parametrize(("version", "name"), POSITIONAL)
def test_parameters_come_in_the_peers_order(version, name):
    parameters = inspect.signature(getattr(MODULES[version], name)).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == POSITIONAL[version, name].split()


def every_attention_function():
    for version in MODULES:
        yield AttentionCase(version=version)
        yield AttentionCase(version=version, ragged=True)
        yield AttentionCase(version=version, packed="qkv", kv_heads=6, keys=20)
        yield CacheCase(version=version, new_keys=20)
    yield AttentionCase(version=2, packed="qkv", kv_heads=6, keys=20, ragged=True)
    yield AttentionCase(version=2, packed="kv")
    yield AttentionCase(version=2, packed="kv", ragged=True)


@pytest.mark.parametrize("case", list(every_attention_function()))
def test_features_without_kernels_are_refused_by_every_function(case):
    call = case.build("cpu")
    given = call.keywords
    call.keywords = given | {"mask_mod": print}
    with pytest.raises(NotImplementedError, match="mask_mod"):
        call.run()
    first = "q" if "q" in given else "qkv"
    call.keywords = given | {
        first: given[first].to(torch.float8_e4m3fn if case.version == 2 else torch.float8_e5m2)
    }
    with pytest.raises(NotImplementedError, match="FP8"):
        call.run()
    call.keywords = given | {"casual": True}
    with pytest.raises(TypeError, match="casual"):
        call.run()


def test_scheduler_metadata_refuses_what_the_call_would():
    arguments = 1, 1, 16, 2, 2, 64, torch.ones(1, dtype=torch.int32)
    assert fa3.get_scheduler_metadata(*arguments, attention_chunk=8).tolist() == [0]
    with pytest.raises(NotImplementedError, match="qkv_dtype"):
        fa3.get_scheduler_metadata(*arguments, torch.int8)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v": None}, "k and v need each other"),
        ({"k": None, "v": None}, "need new k and v"),
        ({"rotary_sin": None}, "rotary_cos and rotary_sin need each other"),
        ({"rotary_cos": zeros(144, 32), "rotary_sin": zeros(144, 32)}, "at most 29 columns"),
        ({"cache_seqlens": None}, "need cache_seqlens"),
        ({"cache_seqlens": 145}, "cache_seqlens must be from 0"),
        ({"cache_seqlens": 130}, "slots"),
        ({"cache_seqlens": ints(1)}, r"cache_seqlens must have shape \[3\]"),
        ({"cache_leftpad": ints(3).long()}, "cache_leftpad must be int32"),
        ({"cache_batch_idx": ints(2)}, "cache_batch_idx must have shape"),
        ({"rotary_seqlens": ints(1)}, "rotary_seqlens must have shape"),
        ({"page_table": ints(3)}, "page table must be int32"),
        ({"k": zeros(3, 20, 2, 60)}, "k must have a head size of 59"),
        ({"k": zeros(2, 20, 2, 59)}, "k must have q's 3 sequences"),
        ({"q": zeros(3, 20, 6, 60)}, "k_cache must have a head size of 60"),
        ({"q": zeros(60, 6, 59)}, "q must have shape"),
        ({"q": zeros(4, 20, 6, 59)}, "a row for each of 4"),
        ({"out": zeros(3, 20, 6, 64)}, "out must have a head size of 59"),
        ({"softmax_scale": -1.0}, "scale"),
        ({"alibi_slopes": torch.ones(5)}, "alibi_slopes"),
        ({"window_size": (1, 2, 3)}, "window_size must be a pair"),
        ({"fa_version": 5}, "must be 2, 3 or 4"),
        ({"sinks": zeros(6), "s_aux": zeros(6)}, "one option"),
    ],
)
def test_a_wrong_argument_is_named_and_the_cache_is_not_written(changes, message):
    call = CacheCase(version=3, dim=59, new_keys=20, rotary_dim=32).build("cpu")
    cache = call.keywords["k_cache"]
    before = cache.clone()
    call.keywords |= changes
    with pytest.raises(ValueError, match=message):
        call.run()
    assert torch.equal(cache, before)


def test_a_block_table_needs_lengths():
    call = AttentionCase(version=2, ragged=True, page_size=16).build("cpu")
    del call.keywords["cu_seqlens_k"]
    with pytest.raises(ValueError, match="seqused_k or cu_seqlens_k"):
        call.run()


@pytest.mark.parametrize("heads", [None, 0, 5, 10])
def test_packed_heads_must_split_evenly(heads):
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(zeros(1, 4, 10, 16), num_heads_q=heads)
