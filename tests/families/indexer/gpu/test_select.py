import pytest
import torch

import attngen
from attngen import indexer
from attngen.reference import indexer as reference

HEADS, DIM, PAGE = 32, 128, 64
FP8 = torch.float8_e4m3fn


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def small_integers(*shape, device):
    """Every sum of their products is exact, so all orders of summation choose the same keys, and many tie."""
    return torch.randint(-2, 3, shape, device=device).float()


def packed_problem(device, queries=45, keys=700):
    q, k = (small_integers(*shape, DIM, device=device).to(FP8) for shape in ((queries, HEADS), (keys,)))
    starts = torch.randint(keys, (queries,), dtype=torch.int32, device=device)
    ends = starts + torch.randint_like(starts, keys // 2)  # some pass the last key
    weights = small_integers(queries, HEADS, device=device)
    return (
        (q, torch.ones(queries, HEADS, device=device)),
        (k, torch.ones(keys, device=device)),
        weights,
        starts,
        ends,
    )


def paged_problem(device, lengths=(0, 1, 70, 640, 333), next_n=2, width=10):
    batch, pages = len(lengths), len(lengths) * width
    keys = small_integers(pages, PAGE * DIM, device=device).to(FP8).view(torch.uint8)
    cache = torch.cat([keys, torch.ones(pages, PAGE, device=device).view(torch.uint8)], 1)
    q = small_integers(batch, next_n, HEADS, DIM, device=device).to(FP8)
    weights = small_integers(batch * next_n, HEADS, device=device)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, width)
    return q, cache.view(pages, PAGE, 1, DIM + 4), weights, table, indices(lengths, device)


def expect_the_reference(name, problem, budget, **options):
    expected = getattr(reference, name)(*problem, 40, **options)
    counts = torch.full_like(expected[:, 0], -1)
    found = getattr(indexer, name)(*problem, 40, budget=budget, counts_out=counts, **options)
    assert torch.equal(found, expected)
    assert counts.tolist() == (expected >= 0).sum(1).tolist()


@pytest.mark.parametrize("budget", [2816, 20_000, 1 << 30], ids=["one row", "some rows", "all rows"])
@pytest.mark.parametrize(
    "options", [{}, {"relative": True}, {"max_keys": 350}, {"logits_dtype": torch.bfloat16}], ids=str
)
def test_packed_keys_under_any_budget(device, budget, options):
    expect_the_reference("select", packed_problem(device), budget, **options)


@pytest.mark.parametrize("has_sequences", [False, True])
def test_packed_keys_as_slots(device, has_sequences):
    table = torch.randperm(30, dtype=torch.int32, device=device).view(5, 6)
    sequences = torch.randint(5, (45,), dtype=torch.int32, device=device) if has_sequences else None
    paging = {"page_table": table, "page_size": PAGE, "sequences": sequences}
    expect_the_reference("select", packed_problem(device), 20_000, **paging)


@pytest.mark.parametrize("budget", [9000, 20_000, 1 << 30], ids=["one sequence", "some", "all"])
@pytest.mark.parametrize("options", [{}, {"slots": True}, {"max_keys": 640}, {"max_keys": 700}], ids=str)
@pytest.mark.parametrize("next_n", [1, 3])
def test_paged_keys_under_any_budget(device, budget, options, next_n):
    expect_the_reference("paged_select", paged_problem(device, next_n=next_n), budget, **options)


def test_paged_keys_with_a_length_for_each_query_and_a_schedule(device):
    *problem, lengths = paged_problem(device)
    lengths = torch.stack([lengths // 2, lengths], 1)
    found = indexer.paged_select(*problem, lengths, 40, schedule=indexer.schedule(lengths))
    assert torch.equal(found, reference.paged_select(*problem, lengths, 40))


def test_paged_queries_that_share_a_sequence(device):
    q, cache, weights, table, lengths = paged_problem(device, (50, 51, 52, 600, 601), next_n=1)
    owners = indices([0, 0, 0, 1, 1], device)
    expect_the_reference("paged_select", (q, cache, weights, table[owners], lengths), 6000, indices=owners)


def test_fp4_gives_the_top_of_its_logits(device):
    *_, weights, starts, ends = packed_problem(device)
    q, k = (
        indexer.quantize(torch.randn(*rows, DIM, device=device), format="fp4")
        for rows in ((45, HEADS), (700,))
    )
    whole = indexer.topk(indexer.logits(q, k, weights, starts, ends), 40)
    assert torch.equal(indexer.select(q, k, weights, starts, ends, 40, budget=20_000), whole)


def test_no_queries(device):
    assert indexer.select(*packed_problem(device, queries=0), 40).shape == (0, 40)
    assert indexer.paged_select(*paged_problem(device, lengths=()), 40).shape == (0, 40)


def test_memory_stays_within_the_budget(cuda):
    problem, budget = packed_problem(cuda, queries=2048, keys=50_000), 16 << 20
    out = torch.empty(2048, 2048, dtype=torch.int32, device=cuda)
    torch.cuda.reset_peak_memory_stats()
    indexer.select(*problem, 2048, budget=budget, out=out)
    assert 0 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= budget
    assert torch.equal(out, indexer.topk(indexer.logits(*problem), 2048))


@pytest.mark.parametrize("name", ["select", "paged_select"])
def test_a_graph_follows_new_lengths(cuda, name):
    problem = packed_problem(cuda) if name == "select" else paged_problem(cuda)
    getattr(indexer, name)(*problem, 40, budget=12_000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = getattr(indexer, name)(*problem, 40, budget=12_000)
    for _ in range(3):
        problem[-1].random_(641)
        graph.replay()
        assert torch.equal(found, getattr(reference, name)(*problem, 40))


def test_it_compiles_into_one_graph(device):
    def both(packed, paged):
        return indexer.select(*packed, 40, budget=70_000), indexer.paged_select(*paged, 40, slots=True)

    torch.compiler.reset()
    problems = packed_problem(device), paged_problem(device)
    found = torch.compile(both, fullgraph=True, backend="aot_eager")(*problems)
    torch.testing.assert_close(found, both(*problems), rtol=0, atol=0)


def test_bad_arguments_are_named(device):
    q, keys, weights, starts, ends = packed = packed_problem(device)
    paged = paged_problem(device)
    faults = {
        "budget must be at least 2816": lambda: indexer.select(*packed, 40, budget=2815),
        "budget must be at least 5120": lambda: indexer.paged_select(*paged, 40, budget=5119),
        "logits_dtype": lambda: indexer.select(*packed, 40, logits_dtype=torch.float16),
        "max_keys": lambda: indexer.select(*packed, 40, max_keys=-1),
        "weights": lambda: indexer.select(q, keys, weights.repeat(2, 1), starts, ends, 40, budget=9000),
        "counts_out": lambda: indexer.select(*packed, 40, counts_out=starts.repeat(2)),
        "page_size": lambda: indexer.select(*packed, 40, page_table=paged[3]),
        "kv_lens": lambda: indexer.paged_select(*paged[:4], paged[4].repeat(2), 40),
        "schedule": lambda: indexer.paged_select(*paged, 40, budget=6000, schedule=paged[3]),
    }
    for message, call in faults.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_results_may_not_overlap_what_another_part_needs(device):
    *problem, starts, ends = packed_problem(device)
    with pytest.raises(ValueError, match="counts_out is written, so it must not overlap ends"):
        indexer.select(*problem, starts, ends, 40, budget=2816, counts_out=ends)
    with pytest.raises(ValueError, match="overlap itself"):
        indexer.select(*problem, starts, ends, 40, budget=2816, out=starts[:40].clone().expand(45, 40))


def test_the_cpu_path_refuses_a_later_parts_bad_value_before_it_writes():
    *problem, starts, ends = packed_problem("cpu")
    starts[-1], ends[-1], out = 0, 351, torch.full((45, 40), 7, dtype=torch.int32)
    with pytest.raises(ValueError, match="max_keys is 350"):
        indexer.select(*problem, starts, ends, 40, budget=2816, max_keys=350, out=out)
    assert (out == 7).all()


def test_explain_lists_the_launches_of_each_part(cuda):
    kernels = attngen.explain(indexer.select, *packed_problem(cuda), 40, budget=70_000)
    assert [name.split("_sm")[0] for name in kernels] == ["indexer", "topk"] * 2


@pytest.mark.parametrize("batch", [1, 150])
def test_a_query_has_the_same_logits_in_a_prompt_and_in_any_batch_of_steps(device, batch):
    """Batch invariance rests on this: a last bit can change the choice."""
    keys, cache = torch.randn(1, 700, DIM, device=device), indexer.new_cache(11, PAGE, DIM, device=device)
    table, lengths = indices([range(11)], device), indices([700] * batch, device)
    indexer.append(keys, cache, table, lengths[:1])
    q, weights = torch.randn(batch, HEADS, DIM, device=device), torch.randn(batch, HEADS, device=device)
    packed = indexer.logits(indexer.quantize(q), indexer.quantize(keys[0]), weights, 0 * lengths, lengths)
    paged = indexer.paged_logits(
        indexer.quantize(q[:, None]), cache, weights, table.repeat(batch, 1), lengths
    )
    assert torch.equal(paged[:, :700], packed)
