"""Bad values in the indexer's logits, cache, top-k and selection. Inputs are made and compared on the CPU."""

import math
import random

import pytest
import torch
from tests.support.bad_values import SEEDS, above, assert_reported, below, guarded_call, outside, same_bits
from torch.utils._pytree import tree_map_only

from attngen import indexer
from attngen._families.indexer.cases.gapped_gemm import GemmCase
from attngen.compat import deep_gemm
from attngen.reference.indexer import dequantize

BATCH, HEADS, DIM, PAGE, WIDTH = 4, 33, 64, 16, 60
PAGES, CAPACITY = BATCH * WIDTH, WIDTH * PAGE
KERNELS = pytest.mark.parametrize(("format", "backend"), [("fp8", None), ("fp4", None), ("fp8", "portable")])


@pytest.fixture(params=SEEDS)
def rng(request, cuda):
    torch.manual_seed(request.param)
    return random.Random(request.param)


@pytest.fixture
def run(cuda):
    """Gives the result, or the argument named by `written`, and the reports."""

    def on_gpu(operation, arguments, written=None):
        result, placed, reports = guarded_call(cuda, operation, arguments)
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, placed[written] if written else result), reports

    return on_gpu


@pytest.fixture
def run_good(run):
    def without_reports(*arguments):
        result, reports = run(*arguments)
        assert not reports, reports
        return result

    return without_reports


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def changed(arguments, name, index, value):
    tensor = arguments[name].clone()
    tensor[index] = value
    return arguments | {name: tensor}


def others(tensor, request):
    return tensor[torch.arange(len(tensor)) != request]


def paging(format="fp8"):
    """A full cache, in which each request has pages of its own."""
    cache = indexer.new_cache(PAGES, PAGE, DIM, format=format)
    table = torch.randperm(PAGES).int().view(BATCH, WIDTH)
    indexer.append(torch.randn(BATCH, CAPACITY, DIM), cache, table, ints([CAPACITY] * BATCH))
    return {"cache": cache, "page_table": table}


def paged(rng, format, backend, next_n=None):
    next_n = next_n or rng.choice([1, 2, 7])
    return paging(format) | {
        "q": indexer.quantize(torch.randn(BATCH, next_n, HEADS, DIM), format=format),
        "weights": torch.randn(BATCH, next_n, HEADS),
        "kv_lens": ints([rng.randint(100, CAPACITY - 100) for _ in range(BATCH)]),
        "backend": backend,
    }


def paged_logits(rng, format, backend, next_n=None):
    arguments = paged(rng, format, backend, next_n)
    dtype = rng.choice([torch.float32, torch.bfloat16])
    return arguments | {"out": torch.zeros(arguments["weights"].shape[:2].numel(), CAPACITY, dtype=dtype)}


def with_bad(name, rng, arguments, request):
    """A bad length, or a bad page among those in use: the arguments, and that value."""
    if name == "kv_lens":
        index, value = request, above(rng, CAPACITY + 1)
    else:
        index, value = (request, rng.randrange(arguments["kv_lens"][request]) // PAGE), outside(rng, 0, PAGES)
    return changed(arguments, name, index, value), value


def assert_only_spoiled(found, good, request):
    found, good = (logits.view(BATCH, -1) for logits in (found, good))
    assert same_bits(others(found, request), others(good, request))
    assert found[request][good[request].isfinite()].isnan().all() and not found[request].isfinite().any()


def assert_only_emptied(found, good, request, requests):
    found, good = (keys.view(requests, -1) for keys in (found, good))
    assert torch.equal(others(found, request), others(good, request)) and (found[request] == -1).all()


# Logits.


@KERNELS
@pytest.mark.parametrize("name", ["page_table", "kv_lens"])
def test_paged_logits(run, run_good, rng, format, backend, name):
    arguments, request = paged_logits(rng, format, backend), rng.randrange(BATCH)
    bad, value = with_bad(name, rng, arguments, request)
    found, reports = run(indexer.paged_logits, bad)
    assert_reported(reports, name, request, value)
    assert_only_spoiled(found, run_good(indexer.paged_logits, arguments), request)


@pytest.mark.parametrize("name", ["page_table", "kv_lens"])
def test_small_paged_logits(run, run_good, rng, name):
    """Pages of 64 and two queries a request reach Hopper's kernel for small calls."""
    arguments, request = paged_logits(rng, "fp8", None, next_n=2), rng.randrange(BATCH)
    table = torch.randperm(BATCH * CAPACITY // 64).int().view(BATCH, -1)
    cache = indexer.new_cache(table.numel(), 64, DIM)
    indexer.append(torch.randn(BATCH, CAPACITY, DIM), cache, table, ints([CAPACITY] * BATCH))
    table[torch.arange(table.shape[1]) * 64 >= arguments["kv_lens"][:, None]] = outside(rng, 0, len(cache))
    arguments |= {"cache": cache, "page_table": table}
    if name == "kv_lens":
        index, value = request, above(rng, CAPACITY + 1)
    else:
        index, value = (
            (request, rng.randrange(arguments["kv_lens"][request]) // 64),
            outside(rng, 0, len(cache)),
        )
    found, reports = run(indexer.paged_logits, changed(arguments, name, index, value))
    assert_reported(reports, name, request, value)
    assert_only_spoiled(found, run_good(indexer.paged_logits, arguments), request)


@KERNELS
def test_junk_that_is_not_in_use_and_any_schedule(run_good, rng, format, backend):
    arguments = changed(paged_logits(rng, format, backend), "kv_lens", 1, 0)
    junk = changed(arguments, "kv_lens", 1, below(rng))
    unused = torch.arange(WIDTH) * PAGE >= arguments["kv_lens"][:, None]
    junk = changed(junk, "page_table", unused, outside(rng, 0, PAGES))
    boundaries = [[rng.choice([rng.randrange(12), outside(rng, 0, 30)]) for _ in range(2)] for _ in range(9)]
    found = run_good(indexer.paged_logits, junk | {"schedule": ints(boundaries)})
    assert same_bits(found, run_good(indexer.paged_logits, arguments))


@KERNELS
def test_equal_indices_with_other_pages(run, run_good, rng, format, backend):
    arguments = paged_logits(rng, format, backend, next_n=1) | {"kv_lens": ints([40, 700, 300, 500])}
    arguments["page_table"][0, :3] = arguments["page_table"][1, :3]  # the rest is not in use
    good, run_id = run_good(indexer.paged_logits, arguments), outside(rng, 0, 9)
    assert same_bits(
        run_good(indexer.paged_logits, arguments | {"indices": ints([run_id] * 2 + [1, 2])}), good
    )
    found, reports = run(indexer.paged_logits, arguments | {"indices": ints([run_id] * 3 + [2])})
    assert_reported(reports, "indices", 2, run_id)
    assert_only_spoiled(found, good, 2)


def test_a_cache_without_pages(run, rng):
    arguments = paged_logits(rng, "fp8", None, next_n=1) | {"kv_lens": ints([0, 0, 5, 0])}
    found, reports = run(indexer.paged_logits, arguments | {"cache": arguments["cache"][:0]})
    assert_reported(reports, "page_table", 2, int(arguments["page_table"][2, 0]))
    assert found[2, :5].isnan().all() and (found == -math.inf).sum() == found.numel() - 5


def packed(format="fp8", backend=None):
    """Twenty queries, with 200 keys each."""
    starts = torch.randint(400, (20,)).int()
    return {
        "q": indexer.quantize(torch.randn(20, HEADS, DIM), format=format),
        "keys": indexer.quantize(torch.randn(900, DIM), format=format),
        "weights": torch.randn(20, HEADS),
        "starts": starts,
        "ends": starts + 200,
        "backend": backend,
    }


@KERNELS
def test_packed_ranges_are_clipped(run_good, rng, format, backend):
    arguments = packed(format, backend) | {"out": torch.zeros(20, 900)}
    arguments["k"] = arguments.pop("keys")
    wild = {name: ints([outside(rng, 0, 901) for _ in range(20)]) for name in ("starts", "ends")}
    clipped = {name: values.clamp(0, 900) for name, values in wild.items()}
    assert same_bits(
        run_good(indexer.logits, arguments | wild), run_good(indexer.logits, arguments | clipped)
    )


def test_the_drop_in_with_too_few_columns(run, rng):
    arguments, row = packed(), rng.randrange(20)
    arguments["ends"][row] += 1

    def as_vllm_calls_it(q, keys, weights, starts, ends, backend):
        return deep_gemm.fp8_fp4_mqa_logits((q[0], None), keys, weights, starts, ends, 200)

    found, reports = run(as_vllm_calls_it, arguments)
    assert_reported(reports, "max_keys", row, 201)
    assert found[row].isnan().all() and others(found, row).isfinite().all()


# Selection, whole and in parts.


@KERNELS
def test_select_with_too_small_a_bound(run, run_good, rng, format, backend):
    options = {"k": 30, "max_keys": 200, "budget": rng.choice([8000, 1 << 20]), "out": ints([[0] * 30] * 20)}
    arguments, row = packed(format, backend) | options, rng.randrange(20)
    start = int(arguments["starts"][row])
    end = above(rng, start + 201)
    found, reports = run(indexer.select, changed(arguments, "ends", row, end))
    assert_reported(reports, "max_keys", row, min(end, 900) - start)
    assert_only_emptied(found, run_good(indexer.select, arguments), row, 20)


def test_select_with_a_bad_sequence(run, run_good, rng):
    slots = {"page_table": torch.randint(99, (3, 13)).int(), "page_size": 16, "sequences": ints([1] * 20)}
    arguments, row, value = (
        packed() | slots | {"k": 30, "budget": 30_000},
        rng.randrange(20),
        outside(rng, 0, 3),
    )
    found, reports = run(indexer.select, changed(arguments, "sequences", row, value))
    assert_reported(reports, "sequences", row, value)
    assert_only_emptied(found, run_good(indexer.select, arguments), row, 20)


@pytest.mark.parametrize("name", ["page_table", "kv_lens", "max_keys"])
def test_paged_select(run, run_good, rng, name):
    options = {"k": 30, "slots": True, "max_keys": CAPACITY - 100, "budget": rng.choice([8000, 1 << 20])}
    arguments, request = paged(rng, "fp8", None, next_n=2) | options, rng.randrange(BATCH)
    arguments["kv_lens"][request - 1] = -(2**31)  # padding
    if name == "max_keys":
        bad, value = changed(arguments, "kv_lens", request, CAPACITY - 99), CAPACITY - 99
    else:
        bad, value = with_bad(name, rng, arguments, request)
    found, reports = run(indexer.paged_select, bad)
    assert_reported(reports, name, request, value)
    assert_only_emptied(found, run_good(indexer.paged_select, arguments), request, BATCH)
    assert (found.view(BATCH, -1)[request - 1] == -1).all()


# Top-k: one block, a cluster, and one block with several tiles.

COLUMNS = pytest.mark.parametrize("columns", [700, 70_000, 270_000])


def choice(columns):
    """Each row chooses 50 keys before its last page, which is not in the table."""
    return {
        "scores": torch.randn(3, columns),
        "k": 50,
        "ends": ints([columns - 100] * 3),
        "page_table": torch.randint(9999, (3, columns // 100 - 1)).int(),
        "page_size": 100,
        "sequences": ints([2, 0, 1]),
        "out": ints([[0] * 50] * 3),
        "counts_out": ints([7] * 3),
    }


def keys_and_counts(**arguments):
    return indexer.topk(**arguments), arguments["counts_out"]


@COLUMNS
@pytest.mark.parametrize("fault", ["sequence", "page", "token"])
def test_topk(run, rng, columns, fault):
    arguments, row = choice(columns), rng.randrange(3)
    token = columns - 1 if fault == "token" else rng.randrange(columns - 100)
    arguments["scores"][row, token] = 99
    if fault == "sequence":
        name, value = "sequences", outside(rng, 0, 3)
        bad = changed(arguments, name, row, value)
    elif fault == "page":
        name, value = "page_table", outside(rng, 0, 2**25)  # whose slots would not fit 32 bits
        bad = changed(arguments, name, (int(arguments["sequences"][row]), token // 100), value)
    else:
        name, value = "page_table", token
        bad = changed(arguments, "ends", row, columns)
        bad["scores"][row, -100:-1] = -99
    (found, counts), reports = run(keys_and_counts, bad)
    assert_reported(reports, name, row, value)
    assert_only_emptied(found, indexer.topk(**arguments), row, 3)
    assert counts.tolist() == [0 if index == row else 50 for index in range(3)]


@COLUMNS
def test_topk_clips_ranges_and_ignores_the_pages_of_empty_rows(run_good, rng, columns):
    arguments = choice(columns) | {"starts": ints([below(rng), above(rng, columns), 5])}
    arguments["ends"][1:] = ints([above(rng, columns), below(rng)])
    arguments["sequences"][1:] = outside(rng, 0, 3)
    assert torch.equal(run_good(indexer.topk, arguments), indexer.topk(**arguments))


# The cache.

OFFSETS = [0, 3, 4, 9, 21]


def new_keys(rng, **placement):
    """Ragged keys, followed by two rows of padding."""
    format = rng.choice(["fp8", "fp4"])
    return paging(format) | {"k": torch.randn(23, DIM), "cu_seqlens_q": ints(OFFSETS)} | placement


def appended(arguments):
    cache = arguments["cache"].clone()
    indexer.append(**arguments | {"cache": cache})
    return cache


@pytest.mark.parametrize("name", ["page_table", "kv_lens", "cu_seqlens_q"])
def test_append(run, rng, name):
    arguments = new_keys(rng, kv_lens=ints([2 * PAGE] * BATCH))  # all new keys go to each second page
    request = rng.randrange(BATCH)
    if name == "page_table":
        index, value = (request, 1), outside(rng, 0, PAGES)
    elif name == "kv_lens":
        index, value = request, above(rng, CAPACITY + 1)
    else:
        request, index, value = rng.choice([(0, 0, below(rng)), (BATCH - 1, BATCH, above(rng, 24))])
    found, reports = run(indexer.append, changed(arguments, name, index, value), "cache")
    assert_reported(reports, name, request, value)
    assert torch.equal(found, appended(changed(arguments, "kv_lens", request, 0)))


def test_append_with_junk_that_is_not_in_use(run_good, rng):
    arguments = new_keys(rng, kv_lens=ints([PAGE, below(rng), 2, above(rng, CAPACITY + 1)]))
    arguments["cu_seqlens_q"][BATCH] = below(rng, 9)  # the last request has no rows
    arguments["page_table"][:, 1:] = arguments["page_table"][1::2] = outside(rng, 0, PAGES)
    assert torch.equal(run_good(indexer.append, arguments, "cache"), appended(arguments))


@pytest.mark.parametrize("bits", [32, 64])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_append_by_slots(run, rng, bits, has_offsets):
    slots = torch.randperm(PAGES * PAGE)[:23].to(torch.int32 if bits == 32 else torch.int64)
    slots[5], row, value = -1, rng.randrange(9, 21), outside(rng, -1, PAGES * PAGE, bits)
    arguments = new_keys(rng, slot_mapping=slots, page_table=None)
    if has_offsets:
        slots[21:] = value
    else:
        del arguments["cu_seqlens_q"]
    found, reports = run(indexer.append, changed(arguments, "slot_mapping", row, value), "cache")
    assert_reported(reports, "slot_mapping", BATCH - 1 if has_offsets else row, value)
    assert torch.equal(found, appended(changed(arguments, "slot_mapping", row, -1)))


@pytest.mark.parametrize("format", ["fp8", "fp4"])
@pytest.mark.parametrize("fault", ["page", "offset", "length"])
def test_gather(run, rng, format, fault):
    """The last request is spoiled."""
    arguments = paging(format) | {"cu_seqlens_k": ints(OFFSETS), "tokens": 1000, "format": format}
    arguments["page_table"][:-1, 1:] = outside(rng, 0, PAGES)
    if fault == "page":
        name, value, end = "page_table", outside(rng, 0, PAGES), 21
        bad = changed(arguments, name, (BATCH - 1, 0), value)
    elif fault == "offset":
        name, value, end = "cu_seqlens_k", above(rng, 1001), 1000
        bad = changed(arguments, name, BATCH, value)
    else:
        name, value, end = "cu_seqlens_k", CAPACITY + 1, 9 + CAPACITY + 1
        bad = changed(arguments, name, BATCH, end)
    found, reports = run(indexer.gather, bad)
    assert_reported(reports, name, BATCH - 1, value)
    keys, good = dequantize(found), dequantize(indexer.gather(**arguments))
    assert torch.equal(keys[:9], good[:9]) and keys[9:end].isnan().all() and not keys[end:].any()


def test_gather_without_rows(run):
    _, reports = run(indexer.gather, paging() | {"cu_seqlens_k": ints([0, 0, 0, 0, 5]), "tokens": 0})
    assert_reported(reports, "cu_seqlens_k", 3, 5)


# The product has no index, and no scale is bad for it.


@pytest.mark.parametrize("backend", [None, "portable"])
@pytest.mark.parametrize("splits", [(128, 64, 128), (60, 3, 10)], ids=str)
def test_any_scale_of_the_product_reaches_only_its_row(run_good, rng, backend, splits):
    case = GemmCase(m=rng.randint(4, 250), k=144, splits=splits, heads=2, small_integers=True)
    arguments = {name: operand.contiguous() for name, operand in case.operands("cpu").items()}
    arguments["a_scales"][:3, 0] = torch.tensor([0, -2, math.nan])
    out = torch.zeros(case.m, 2 * sum(splits), dtype=torch.bfloat16)
    arguments |= {"head_splits": splits, "out": out, "backend": backend}
    found = run_good(indexer.gapped_gemm, arguments)
    torch.testing.assert_close(found, indexer.gapped_gemm(**arguments), rtol=0, atol=0, equal_nan=True)
