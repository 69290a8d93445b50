"""The engines' calls on the CPU path. gpu/test_engine_dropins.py runs the same on the kernels."""

from functools import partial

import pytest
import torch
from tests.integrations.compat.engine_cases import CASES, sglang_cache, vllm, vllm_mla

import attngen
from attngen.compat import flash_attn_interface as fa3


@pytest.mark.parametrize("name", CASES)
def test_a_call_has_a_kernel_and_matches_the_oracle(name, library_dir):
    kernels = []

    def plan_and_run(function, *args, **options):
        """The plan also shows that nothing reads a tensor on the host."""
        kernels.extend(attngen.explain(function, *args, sm=90, **options))
        return function(*args, **options)

    CASES[name].build("cpu", plan_and_run).check()
    assert kernels


@pytest.mark.parametrize(
    "name", ["vllm, causal by sequence", "vllm, a shard", "sglang, only_qv", "sglang, qv in a window"]
)
def test_a_call_compiles_to_one_graph(name):
    def compiled(function, *args, **options):
        return torch.compile(function, fullgraph=True, backend="eager")(*args, **options)

    torch.compiler.reset()
    CASES[name].build("cpu", compiled).check()


def test_a_window_sees_new_keys_in_a_cache_with_gaps_between_its_pages():
    q, k, v, qv = (torch.randn(2, 1, 1, dim).bfloat16() for dim in (64, 64, 512, 512))
    caches = (torch.zeros(2, 9, 1, dim, dtype=torch.bfloat16)[:, :8] for dim in (64, 512))
    assert torch.equal(
        fa3.flash_attn_with_kvcache(q, *caches, k, v, qv, cache_seqlens=3, window_size=(0, 0)), v
    )


@pytest.mark.parametrize(
    ("total", "rank", "seen"),
    [
        (7, 0, [2, 2, 2, 3]),
        (7, 1, [1, 2, 2, 2]),
        (7, 2, [1, 1, 2, 2]),
        (4, 0, [1, 1, 1, 2]),
        (4, 2, [0, 0, 1, 1]),
    ],
)
@pytest.mark.parametrize("paged", [False, True])
def test_a_rank_of_three_sees_its_keys_up_to_each_query(total, rank, seen, paged):
    """As in vLLM's kernel, query i of 4 stands at total - 4 + i, and key j at 3 j + rank."""
    held = len(range(rank, total, 3))
    q, k = torch.zeros(2, 4, 1, 8, dtype=torch.bfloat16)
    ints = partial(torch.tensor, dtype=torch.int32)
    keys = (
        {"seqused_k": ints([held]), "block_table": ints([[0]])}
        if paged
        else {"cu_seqlens_k": ints([0, held])}
    )
    k = k[None] if paged else k
    shard = {"cp_world_size": 3, "cp_rank": rank, "cp_tot_seqused_k": ints([total])}
    _, lse = fa3.flash_attn_varlen_func(
        q, k, k, cu_seqlens_q=ints([0, 4]), causal=True, return_softmax_lse=True, **keys, **shard
    )
    assert lse[0].exp().round().tolist() == seen


def test_sglang_s_names_in_scheduler_metadata():
    sizes = {"batch_size": 1, "max_seqlen_q": 1, "max_seqlen_k": 9, "headdim": 64, "page_size": 1}
    lengths = torch.ones(1, dtype=torch.int32)
    assert fa3.get_scheduler_metadata(
        **sizes, num_heads=8, num_heads_k=2, cache_seqlens=lengths
    ).tolist() == [0]


def test_no_keyword_is_refused_as_none():
    case = CASES["vllm"].build("cpu")
    assert torch.equal(vllm(case, rel_bias=None, sfq=None, dropout_p=None)[0], vllm(case)[0])


SHARD = {"cp_world_size": 2, "cp_tot_seqused_k": torch.ones(4, dtype=torch.int32)}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"mask_mod": print}, NotImplementedError, "mask_mod.*expression"),
        ({"block_sparse_tensors": ()}, NotImplementedError, "block_sparse_tensors"),
        ({"rel_bias": torch.ones(1)}, TypeError, "rel_bias"),
        ({"causal": torch.ones(4, dtype=torch.bool)}, TypeError, "causal must be a bool.*dynamic_causal"),
        ({"dynamic_causal": torch.ones(3)}, ValueError, "dynamic_causal must have shape"),
        ({"cp_world_size": 2}, TypeError, "cp_tot_seqused_k"),
        (SHARD | {"cp_rank": 2}, ValueError, "cp_rank"),
        (SHARD | {"window_size": (4, 0)}, NotImplementedError, "cp_world_size excludes window_size"),
        ({"gather_kv_indices": torch.ones(1)}, NotImplementedError, "gather_kv_indices needs q_v"),
        ({"output_scale": torch.ones(1)}, ValueError, "out must have"),
        ({"page_table": torch.ones(1)}, ValueError, "one option"),
        ({"only_qv": True}, TypeError, "qv"),
        (
            {"k_descale": torch.ones(24, 16, 1), "k": torch.zeros(24, 16, 1, 64).to(torch.float8_e4m3fn)},
            ValueError,
            "k_descale",
        ),
    ],
)
def test_what_is_not_served_is_refused_by_name(changes, error, message):
    with pytest.raises(error, match=message):
        vllm(CASES["vllm"].build("cpu"), **changes)


def test_flash_mla_refuses_other_formats_by_name():
    case = CASES["vllm, FlashMLA"].build("cpu")
    with pytest.raises(NotImplementedError, match="kv_format"):
        vllm_mla(case, kv_format="V32_NO_ROPE")
    for row in (528, 584):
        case.k = torch.zeros(24, 16, 1, row, dtype=torch.uint8)
        with pytest.raises(ValueError, match=f"k_cache .* got {row}"):
            vllm_mla(case, is_fp8_kvcache=True)


@pytest.mark.parametrize(
    ("spoiled", "index", "value"),
    [("lengths", 1, 2**31 - 1), ("lengths", 1, 97), ("table", (0, 4), 99), ("offsets", 4, 26)],
)
def test_a_bad_value_is_found_where_each_token_is_a_sequence(spoiled, index, value):
    case = CASES["sglang, qv in a window"].build("cpu")
    getattr(case, spoiled)[index] = value
    with pytest.raises(ValueError, match=r"kv_lens|page_table"):
        sglang_cache(case, window=(20, 0))


def test_junk_out_of_use_raises_no_alarm_there():
    case = CASES["sglang, qv in a window"].build("cpu")
    expected = sglang_cache(case, window=(20, 0))
    case.table[0, 0] = case.table[0, 5] = case.table[2] = case.lengths[2] = 2**31 - 1
    torch.testing.assert_close(sglang_cache(case, window=(20, 0)), expected, atol=0, rtol=0)
