"""The FlashMLA drop-in and FlashAttention-3's `qv`, on the CPU path."""

import inspect

import pytest
import torch
from tests.integrations.compat.latent_dropin_cases import FLASH_MLA, QV, check
from tests.support.latent_batches import ints

from attngen.compat import flash_mla
from attngen.compat.flash_attn_interface import flash_attn_func, flash_attn_varlen_func

PARAMETERS = {
    flash_mla.flash_mla_with_kvcache: "q k_cache block_table cache_seqlens head_dim_v "
    "tile_scheduler_metadata num_splits softmax_scale causal is_fp8_kvcache indices attn_sink extra_k_cache "
    "extra_indices_in_kvcache topk_length extra_topk_length out enable_batch_invariant",
    flash_mla.flash_mla_sparse_fwd: "q kv indices sm_scale d_v attn_sink topk_length out",
}


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("case", FLASH_MLA + QV, ids=repr)
def test_a_call_matches_the_oracle(case):
    torch.manual_seed(0)
    case.build("cpu")
    check(case, case.run())


@pytest.mark.parametrize("function", PARAMETERS, ids=lambda function: function.__name__)
def test_the_parameters_are_flash_mlas(function):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == PARAMETERS[function].split()


@pytest.mark.parametrize(
    ("named", "change"),
    [
        ("num_splits", {"num_splits": ints([0])}),
        ("head_dim_v", {"head_dim_v": 600}),
        ("block_table", {"block_table": None}),
        ("cache_seqlens", {"cache_seqlens": ints([1, 1])}),
        ("k_cache", {"is_fp8_kvcache": True}),
        ("k_cache", {"k_cache": zeros(1, 64, 3, 576)}),
        ("is_fp8_kvcache", {"k_cache": torch.zeros(1, 64, 1, 656, dtype=torch.uint8)}),
        ("causal", {"causal": True, "indices": ints([[[0]]])}),
        ("topk_length", {"topk_length": ints([1])}),
        ("topk_length", {"topk_length": ints([1, 1]), "indices": ints([[[0]]])}),
        (
            "tile_scheduler_metadata",
            {"tile_scheduler_metadata": flash_mla.FlashMLASchedMeta(ints([0, 5, 9]))},
        ),
    ],
)
def test_a_bad_argument_is_named(named, change):
    call = {"q": zeros(1, 1, 4, 576), "k_cache": zeros(1, 64, 1, 576), "head_dim_v": 512}
    call |= {"block_table": ints([[0]]), "cache_seqlens": ints([1])}
    call["tile_scheduler_metadata"], _ = flash_mla.get_mla_metadata(call["cache_seqlens"], 4, 1)
    with pytest.raises(ValueError, match=named):
        flash_mla.flash_mla_with_kvcache(**call | change)


@pytest.mark.parametrize("option", [{"alibi_slopes": torch.ones(1)}, {"dynamic_causal": ints([1])}], ids=str)
def test_qv_refuses_what_mla_lacks(option):
    q, v = zeros(1, 8, 1, 64), zeros(1, 8, 1, 512)
    with pytest.raises(NotImplementedError, match=f"qv with {next(iter(option))}"):
        flash_attn_func(q, q, v, qv=v, **option)


def test_vllms_q_v_is_qv():
    q, k, v, qv = (torch.randn(1, 8, 1, dim).bfloat16() for dim in (64, 64, 512, 512))
    paged = {"seqused_k": ints([8]), "block_table": ints([[0]]), "cu_seqlens_q": ints([0, 8])}
    assert torch.equal(
        flash_attn_varlen_func(q[0], k, v, q_v=qv[0], **paged), flash_attn_func(q, k, v, qv=qv)[0]
    )
