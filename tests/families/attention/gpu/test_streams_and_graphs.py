"""Streams, CUDA graphs, repeatability, devices, and what a call costs the host."""

import itertools
import threading
import timeit

import pytest
import torch

import attngen
from attngen._families.attention.cases.calls import Call
from attngen._families.attention.cases.case import Case
from attngen._families.attention.cases.comparison import compare, verify

PAGED = "q_paged_kv"
STALL_CYCLES = 400_000_000  # about 0.2 s
BATCHES = {
    "decode": ((1, 5000), (1, 900), (1, 3)),
    "prefill": ((300, 5000), (700, 700)),
    "mixed": ((1, 5000), (300, 900), (0, 0), (4, 2000)),
}
EACH_BATCH = pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)


def serving(lengths, device, **options):
    return Call(Case(lengths, layout=PAGED, ragged_q=True, return_softmax="lse", **options), device)


def captured(call):
    """A graph of the call, and the results that its replays write."""
    call.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call.run()
    return graph, results


def same_bits(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


@EACH_BATCH
def test_repeats_and_replays_give_the_same_bits(cuda, backend, lengths):
    call = serving(lengths, cuda, backend=backend, repeat=9)
    expected = [result.clone() for result in verify(call)]
    graph, replayed = captured(call)
    for repeat in range(20):
        assert same_bits(call.run(), expected), repeat
        graph.replay()
        assert same_bits(replayed, expected), repeat


@pytest.mark.parametrize(
    "storage", [{"layout": PAGED, "cache_scales": "head"}, {"padded": True}], ids=["paged", "padded"]
)
def test_a_graph_freezes_no_value_on_the_device(cuda, backend, queries, storage):
    case = Case(
        ((queries, 4000),) * 4, ragged_q=True, sinks=True, alibi="head", return_softmax="lse", **storage
    )
    call = Call(case.but(filler=0.0, backend=backend), cuda)
    options = call.options
    options["kv_lens"].fill_(1)
    graph, results = captured(call)
    for q_lens, kv_lens in [
        ([queries] * 4, [4000, 10, 900, 4000]),
        ([1, 0, queries, min(3, queries)], [700, 3, 0, 3999]),
        ([0] * 4, [0] * 4),
        ([1] * 4, [1, 4000, 65, 2]),
    ]:
        lengths = {"cu_seqlens_q": [0, *itertools.accumulate(q_lens)], "q_lens": q_lens, "kv_lens": kv_lens}
        for name in lengths.keys() & options.keys():
            options[name].copy_(torch.tensor(lengths[name]))
        for name in {
            "page_table",
            "kv_starts",
            "k_scale",
            "v_scale",
            "sinks",
            "alibi_slopes",
        } & options.keys():
            options[name].copy_(options[name].roll(1, 0))
        graph.replay()
        compare(call, *results)


@EACH_BATCH
def test_calls_queue_on_the_current_stream_without_waiting(cuda, backend, lengths):
    call = serving(lengths, cuda, backend=backend)
    steps = [call.options["kv_lens"].clone(), call.options["kv_lens"] // 3]
    expected = [call.run(kv_lens=kv_lens, out=None) for kv_lens in steps]
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for stall in (0, STALL_CYCLES):  # the first round warms the allocator, whose growth may synchronise
            results = []
            torch.cuda._sleep(stall)
            for kv_lens in steps:
                call.options["kv_lens"].copy_(kv_lens)
                results.append(call.run(out=None))
        was_waiting = not stream.query()
    torch.cuda.synchronize()
    assert was_waiting, "a call synchronised with its stream"
    assert all(map(same_bits, results, expected))


@EACH_BATCH
def test_streams_that_run_at_once_share_nothing(cuda, backend, lengths):
    calls = [serving(lengths, cuda, backend=backend, seed=seed) for seed in range(3)]
    expected = [call.run(out=None) for call in calls]
    streams = [torch.cuda.Stream() for _ in calls]
    torch.cuda.synchronize()
    torch.cuda._sleep(STALL_CYCLES // 10)  # holds all the streams back, so that they start together
    results = []
    for call, stream in zip(calls, streams, strict=True):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results.append([call.run(out=None) for _ in range(10)])
    torch.cuda.synchronize()
    for found, alone in zip(results, expected, strict=True):
        assert all(same_bits(result, alone) for result in found)


def test_a_thread_that_has_never_used_cuda(cuda, backend):
    call = Call(Case(((300, 300),), backend=backend), cuda)
    operation, arguments, options = call.bind()
    torch.cuda.synchronize()
    thread = threading.Thread(target=operation, args=arguments, kwargs=options)
    thread.start()
    thread.join()
    compare(call, options["out"])


def test_tensors_on_a_second_gpu(cuda, queries):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    first, second = (Call(Case(((queries, 500),), dim=256), f"cuda:{index}") for index in range(2))
    with torch.cuda.device(0):
        verify(first)
        verify(second)
        assert torch.cuda.current_device() == 0
        with pytest.raises(ValueError, match=r"\bk\b"):
            attngen.attention(first.q, second.k, first.v)


def test_a_compiled_step_takes_any_batch_in_one_graph(device):
    def step(q, *cache):
        return attngen.paged_attention(q, *cache, causal=True).flatten(2)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch in (3, 5, 17):
        call = Call(Case(((1, 100),), repeat=batch, layout=PAGED), device)
        arguments = [x.clone() for x in call.bind()[1]]
        with torch.compiler.set_stance("default" if batch == 3 else "fail_on_recompile"):
            assert torch.equal(compiled(*arguments), step(*arguments))


@pytest.mark.timed
@pytest.mark.parametrize("layout", ["separate_q_k_v", PAGED])
def test_an_eager_call_costs_the_host_at_most_20_microseconds(cuda, queries, layout):
    operation, arguments, _ = Call(Case(((queries, 1024),), layout=layout), cuda).bind()
    burst = timeit.Timer(lambda: operation(*arguments, causal=True), setup=torch.cuda.synchronize)
    assert min(burst.repeat(repeat=30, number=100)) / 100 * 1e6 <= 20


@pytest.mark.parametrize(
    ("lengths", "repeat", "layout", "megabytes"),
    [
        (((4096, 4096),), 1, "separate_q_k_v", 8),
        (((1, 32768),), 1, PAGED, 8),
        (((1, 512),), 256, PAGED, 8),
        (((1, 2048),) * 7 + ((512, 512),), 8, PAGED, 38),  # the planner may split keys
        (((4096, 4096),), 1, PAGED, 38 + 16),  # and stage them
    ],
    ids=["prefill", "long_decode", "wide_decode", "mixed", "paged_prefill"],
)
def test_a_call_takes_only_what_the_manual_states_beyond_its_output(cuda, lengths, repeat, layout, megabytes):
    call = Call(Case(lengths, repeat, layout=layout, ragged_q=True, heads=32, kv_heads=8), cuda)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(torch.cuda.Stream()):  # where no workspace is kept from an earlier call
        torch.cuda.synchronize()
        call.run()
    assert torch.cuda.max_memory_allocated() - before <= megabytes << 20
    assert torch.cuda.memory_allocated() <= before
    for _ in range(3):  # the default stream keeps one workspace
        torch.cuda.synchronize()
        call.run()
    assert torch.cuda.max_memory_allocated() - before <= megabytes << 20
