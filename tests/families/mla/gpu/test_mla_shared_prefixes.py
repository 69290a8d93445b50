"""MLA decode of requests that start with the same pages."""

import pytest
import torch
from tests.support.latent_batches import FP8, Batch, ints

import attngen
from attngen import mla
from attngen._families.mla.cases.calls import DenseCase

SCALE = 192**-0.5
LENGTHS = (700, 400, 641, 385, 640, 900, 0, 384, 660, 1300, 1000)
GROUPS = (0, 1, 0, 1, 0, 1, -1, 1, 0, 0, 0)
PREFIXES = (640, 384)


def sharing(device, **options):
    batch = Batch(LENGTHS, device, **options)
    return batch, batch.share_prefixes(GROUPS, PREFIXES)


def decode(q, batch, claims, **options):
    options |= {"cache_scale": batch.cache_scale, "return_softmax": "lse"}
    return mla.decode(q, *batch.paged, scale=SCALE, causal=True, shared_prefixes=claims, **options)


@pytest.mark.parametrize("cache_dtype", [None, FP8, torch.uint8], ids=["same", "fp8", "packed"])
@pytest.mark.parametrize(
    ("tokens", "heads", "page_size"), [(1, 16, 64), (2, 16, 128), (3, 2, 16), (1, 64, 64)]
)
def test_groups_match_float64(device, backend, cache_dtype, tokens, heads, page_size):
    batch, claims = sharing(device, cache_dtype=cache_dtype, page_size=page_size)
    q, options = batch.normal(len(LENGTHS), tokens, heads, 576), {"sinks": torch.randn(heads, device=device)}
    batch.check_decode(decode(q, batch, claims, backend=backend, **options), q, SCALE, causal=True, **options)


@pytest.mark.parametrize("requests", [2, 45, 1024])
def test_ragged_drafts_in_batches_of_any_size(cuda, backend, requests):
    lengths = tuple(260 + request % 7 for request in range(requests))
    options = {"heads": 3, "tokens": 2, "ragged": True, "softcap": 2.5, "softmax": "stats"}
    DenseCase(kv_lens=lengths, prefixes=(256, 256)[: 1 + (requests > 2)], backend=backend, **options).check(
        cuda
    )


def test_a_pack_reads_the_prefix_for_its_members(cuda, backend):
    """The results cannot tell, but the partial results in the workspace can."""
    batch, claims = sharing(cuda)
    q = batch.normal(len(LENGTHS), 1, 16, 576)
    size = attngen.workspace_size(decode, q, batch, claims, backend=backend)

    def workspace_after(claims):
        memory = torch.full((size + 256,), 255, dtype=torch.uint8, device=cuda)
        found = decode(q, batch, claims, workspace=memory[:size], backend=backend)
        batch.check_decode(found, q, SCALE, causal=True)
        assert (memory[size:] == 255).all()
        return memory

    request_bytes = 16 * 512 * 4
    first_pack = slice(len(LENGTHS) * request_bytes, (len(LENGTHS) + 2) * request_bytes)
    assert workspace_after(claims)[first_pack].view(torch.float32).isfinite().all()
    assert (workspace_after(claims * 0 - 1)[first_pack] == 255).all()


def test_a_graph_repeats_its_bits_and_follows_new_pages(cuda):
    batch, claims = sharing(cuda)
    q, graph = batch.normal(len(LENGTHS), 1, 16, 576), torch.cuda.CUDAGraph()
    eager = decode(q, batch, claims)
    with torch.cuda.graph(graph):
        found = decode(q, batch, claims)
    graph.replay()
    assert all(map(torch.equal, found, eager))
    batch.page_table[2, 9] = batch.page_table[1, 0]  # which outdates its claim
    batch.kv_lens[0] = 100  # and that of the group's first request
    graph.replay()
    batch.check_decode(found, q, SCALE, causal=True)


@pytest.mark.parametrize("kind", ["of empty requests", "zeros"])
def test_a_schedule_that_keeps_requests_whole_turns_sharing_off(device, backend, kind):
    batch, claims = sharing(device)
    q, schedule = batch.normal(len(LENGTHS), 1, 16, 576), mla.schedule(ints([0] * len(LENGTHS), device))
    options = {"schedule": schedule * (kind != "zeros"), "backend": backend}
    assert all(map(torch.equal, decode(q, batch, claims, **options), decode(q, batch, None, **options)))
