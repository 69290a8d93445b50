"""MLA prefill at 192/128 on the kernels, with its prefix in chunks."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tests.support.latent_batches import FP8, Batch, Prompts, ints

import attngen
from attngen import mla
from attngen.reference import mla as reference

PREFIXES, LENGTHS = (700, 0, 1, 1300, 64), (130, 257, 1, 40, 0)


def relative_error(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("budget", [37, 512, 5000])
@pytest.mark.parametrize("cache_dtype", [None, FP8, torch.uint8], ids=["same", "fp8", "packed"])
def test_any_budget_matches_float64(device, cache_dtype, budget):
    prompts = Prompts(Batch(PREFIXES, device, cache_dtype=cache_dtype), LENGTHS)
    prompts.check(*prompts.run(budget=budget, return_softmax="lse"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_batched_queries_and_no_bound(device, backend, dtype):
    prompts = Prompts(Batch((300, 0, 90), device, dtype), (200, 200, 200), ragged=False)
    prompts.check(prompts.run(budget=256, max_prefix_tokens=None, backend=backend))


def test_heads_in_groups(device):
    prompts = Prompts(Batch((300, 0, 90, 211), device), (70, 20, 130, 9), heads=8)
    prompts.check(*prompts.run(budget=128, return_softmax="lse"))


def test_a_softcap_holds_for_the_prefix_and_the_new_tokens(device):
    prompts = Prompts(Batch((300, 90), device), (70, 130))
    prompts.options["softcap"] = 1.5
    for prefill in (mla.prefill, reference.prefill):
        prompts.check(*prompts.run(prefill, budget=256, return_softmax="lse"))


def test_fp8_chunks_are_as_accurate_as_one_pass(device):
    prompts = Prompts(Batch(PREFIXES, device, cache_dtype=FP8), LENGTHS)
    fp8, exact = prompts.in_fp8(), prompts.expected(torch.float64)[0]
    whole, chunked = prompts.run(reference.prefill, budget=1, **fp8), prompts.run(budget=300, **fp8)
    assert chunked.dtype == torch.bfloat16
    # The reference rounds only q, k and v. The kernels round the weights to e4m3 too, by at most 2^-4.
    assert relative_error(chunked.double(), whole.double()) < 2**-5
    assert relative_error(chunked, exact) < 1.1 * relative_error(prompts.run(budget=5000, **fp8), exact)


def test_with_the_planned_workspace_only_the_projection_allocates(cuda):
    prompts = Prompts(Batch(PREFIXES, cuda), LENGTHS)
    expected = prompts.run(budget=1100)
    options = {"budget": 1100, "out": torch.empty_like(expected)}
    size = prompts.run(partial(attngen.workspace_size, mla.prefill), **options)
    workspace = torch.empty(size, dtype=torch.uint8, device=cuda)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    found = prompts.run(workspace=workspace, **options)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 3  # new tokens, and two rounds
    assert torch.equal(found, expected)


def test_peak_memory_does_not_grow_with_the_prefix(cuda):
    def peak(prefix):
        prompts = Prompts(Batch((prefix, prefix // 2), cuda), (256, 100), heads=16)
        prompts.run(budget=1024)  # libraries allocate at first use
        torch.cuda.reset_peak_memory_stats(cuda)
        before = torch.cuda.memory_stats(cuda)["requested_bytes.all.current"]
        prompts.run(budget=1024)
        return torch.cuda.memory_stats(cuda)["requested_bytes.all.peak"] - before

    assert peak(32768) <= peak(2048) < 32 << 20


def test_a_graph_follows_new_prefix_lengths(cuda):
    prompts, graph = Prompts(Batch(PREFIXES, cuda), LENGTHS), torch.cuda.CUDAGraph()
    prompts.run(budget=512)
    with torch.cuda.graph(graph):
        out = prompts.run(budget=512)
    shorter = ints([3, 0, 0, 1100, 64], cuda)
    prompts.prefixes.kv_lens.copy_(shorter)
    prompts.options["kv_lens"].copy_(shorter + ints(LENGTHS, cuda))
    graph.replay()
    prompts.check(out)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_gapped_projection_gives_the_same_bits(device, fp8):
    prompts = Prompts(Batch(PREFIXES, device), LENGTHS)
    options = {"budget": 512} | (prompts.in_fp8() if fp8 else {})

    def project(latent):
        own, v = (latent @ prompts.weight.T).unflatten(1, (4, 256)).chunk(2, -1)
        return torch.cat([own, torch.full_like(own[..., :64], torch.nan), v], -1)

    assert torch.equal(prompts.run(up_projection=project, gapped=True, **options), prompts.run(**options))


def test_a_compiled_call_gives_the_same_bits(device):
    prompts = Prompts(Batch((300, 90), device), (70, 130))
    compiled = torch.compile(mla.prefill, fullgraph=True, backend="aot_eager")
    assert torch.equal(prompts.run(compiled, budget=256), prompts.run(budget=256))


@pytest.mark.parametrize("as_module", [False, True])
def test_autocast_to_another_dtype_changes_no_bit(device, as_module):
    prompts = Prompts(Batch((300, 90), device), (70, 130))
    projection = partial(F.linear, weight=prompts.weight.float()) if as_module else prompts.weight
    with torch.autocast(device.type, torch.float16):
        found = prompts.run(budget=256, up_projection=projection, return_softmax="lse")
    assert all(map(torch.equal, found, prompts.run(budget=256, return_softmax="lse")))


def test_a_refusal_in_a_later_round_leaves_out_as_it_was(device):
    prompts = Prompts(Batch((300, 90), device), (70, 130))
    out, weights = (
        torch.ones_like(prompts.q[..., :128]),
        iter([prompts.weight, prompts.weight, prompts.weight[:9]]),
    )
    with pytest.raises(ValueError, match="up_projection"):
        prompts.run(budget=256, up_projection=lambda latent: F.linear(latent, next(weights)), out=out)
    assert (out == 1).all()


def test_rows_of_no_request_are_zero(device):
    prompts = Prompts(Batch((300, 90), device), (70, 130))
    prompts.run(budget=256)  # what the allocator will hand out next
    out = prompts.run(budget=256, cu_seqlens_q=ints([5, 70, 190], device), max_prefix_tokens=None)
    assert not out[:5].any() and not out[190:].any()
