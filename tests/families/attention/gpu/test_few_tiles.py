"""Calls with too little work to fill the chip the usual way: split keys, clusters and odd groups."""

import pytest
import torch

from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import verify

PAGED = "q_paged_kv"
CHUNK = Case(((150, 9000),), layout=PAGED, backend="hopper")
UNPAGED = CHUNK.but(layout="separate_q_k_v")
UNSPLIT_BYTES = 4

SPLIT = {
    "paged": CHUNK,
    "unpaged": UNPAGED.but(dtype="fp16", causal=False, strided=True),
    "several waves": CHUNK.but(lengths=((300, 16000),), heads=32, kv_heads=8),
    "some too short": CHUNK.but(
        lengths=((150, 9000), (70, 70), (1, 4000), (0, 9), (99, 1100), (80, 0)), ragged_q=True
    ),
    "padded": UNPAGED.but(lengths=((150, 9000), (40, 3000)), padded=True),
    "a prompt": UNPAGED.but(lengths=((4000, 4000),), heads=1, kv_heads=1),
    "lse and sinks": CHUNK.but(return_softmax="lse", sinks=True, cache_scales="head"),
    "stats": UNPAGED.but(return_softmax="stats", alibi="head"),
    "kept tokens": CHUNK.but(window=(5000, 0), kept_tokens=150, ring_slack=7),
    "quantised": CHUNK.but(kv_dtype="fp8", out_dtype="nvfp4"),
    "fp8": UNPAGED.but(dtype="fp8", return_softmax="lse"),
    "a mask": UNPAGED.but(mask="bits", mask_block=(16, 512)),
    "key ranges": CHUNK.but(window=(3000, 0), key_ranges="scattered"),
    "size 72": CHUNK.but(dim=72),
    "size 192/128": UNPAGED.but(dim=192, dim_v=128),
    "size 512": CHUNK.but(dim=512),
    "portable": CHUNK.but(backend="portable", return_softmax="lse"),
    "portable, in fp8": UNPAGED.but(backend="portable", dtype="fp8"),
    "ratio 7": CHUNK.but(lengths=((40, 9000),), heads=14),
}


@pytest.fixture
def hopper(built_kernels, cuda):
    if all(kernel["backend"] != "hopper" for kernel in built_kernels):
        pytest.skip("most cases are for the hopper back end")
    return cuda


@pytest.mark.parametrize("name", SPLIT)
def test_split_keys_give_the_same_attention(hopper, name):
    call = Call(SPLIT[name], hopper)
    assert call.workspace_size() > call.workspace_size(batch_invariant=True)
    first = verify(call)[0].clone()
    assert torch.equal(call.run()[0].view(torch.uint8), first.view(torch.uint8))


def test_with_too_little_workspace_keys_stay_whole(hopper):
    call = Call(CHUNK, hopper)
    whole = call.run(batch_invariant=True)[0].clone()
    assert not torch.equal(call.run()[0], whole)
    small = torch.empty(UNSPLIT_BYTES, dtype=torch.uint8, device=hopper)
    assert torch.equal(call.run(workspace=small)[0], whole)


def test_a_small_kept_workspace_does_not_change_the_result(hopper):
    call = Call(CHUNK.but(heads=32, kv_heads=8), hopper)
    expected = verify(call)[0].clone()
    Call(Case(((300, 300),), repeat=40), hopper).run()
    assert torch.equal(call.run()[0], expected)


@pytest.mark.parametrize("ratio", [3, 5, 7, 12, 48])
@pytest.mark.parametrize("layout", ["separate_q_k_v", PAGED])
def test_short_requests_of_an_odd_ratio(cuda, backend, layout, ratio):
    lengths = ((257 // ratio + 1, 700), (20, 20), (1, 130))
    case = Case(lengths, layout=layout, heads=2 * ratio, ragged_q=True, backend=backend, return_softmax="lse")
    verify(Call(case, cuda))
    verify(Call(case.but(lengths=lengths[:1], repeat=70, ragged_q=False, return_softmax=None), cuda))


@pytest.mark.parametrize("keys", [1, 192, 193, 700, 2048, 2049, 20000])
@pytest.mark.parametrize(("queries", "dim"), [(1, 64), (8, 128), (3, 256)])
def test_one_request_is_decoded_whole_in_a_cluster_or_in_parts(cuda, keys, queries, dim):
    case = Case(((queries, keys),), layout=PAGED, dim=dim, sinks=True, return_softmax="stats")
    verify(Call(case, cuda))


def test_clusters_serve_requests_of_any_length_up_to_the_tables_width(cuda):
    lengths = ((1, 1500), (2, 0), (0, 30), (4, 65), (1, 1))
    verify(Call(Case(lengths, layout=PAGED, ragged_q=True, out_dtype="fp8"), cuda))
