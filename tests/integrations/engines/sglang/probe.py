"""Notes attngen's calls inside SGLang's workers, as lines of "function [draft] MODE [graph]:layer"."""

import contextvars
import functools
import os
from pathlib import Path

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.runtime_context import get_exec

import attngen
from attngen._core.planning import active_planner
from attngen._families.attention.reference import attend
from attngen.integrations._serving import planning

CALLS = Path("calls.txt")
ALLOCATIONS = Path("allocations.txt")
_caller = contextvars.ContextVar("caller", default="outside")


def _note(line, path=CALLS):
    with path.open("a") as file:
        print(line, file=file)


def _count_calls(module, name):
    function = getattr(module, name)

    @functools.wraps(function)
    def counted(*args, **options):
        result = function(*args, **options)  # one that finds its workspace too small is made again
        if active_planner() is None:
            _note(f"{name} {_caller.get()}")
            if options.get("backend"):
                _note(f"{options['backend']} {name}")
            if (groups := options.get("shared_prefixes")) is not None:
                is_found = groups.is_cuda or (groups[:, 0] >= 0).all()  # a look at a GPU's would wait
                _note(f"{'shared' if is_found else 'unshared'} {_caller.get()}")
        return result

    setattr(module, name, counted)


def _ends_at_the_new_slots(backend, batch):
    """A faulty step of a draft model costs only speed, so no answer would show it."""
    step, size = backend.forward_metadata, backend.token_to_kv_pool.page_size
    last = (step.kv_lens - 1).long()
    pages = step.page_table.gather(1, last[:, None] // size)[:, 0]
    return (pages * size + last % size).equal(batch.out_cache_loc)


def _warning_of_waits(method):
    def watched(*args, **options):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            return method(*args, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return watched


def _allocations():
    return torch.cuda.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"]


def _counting_allocations(method):
    """Notes how many tensors it takes from torch's allocator, beyond an output that it returns."""

    def counted(*args, **options):
        before = _allocations()
        result = method(*args, **options)
        count = _allocations() - before
        if result is not None:
            batch = args[5]
            count -= batch._attn_output is None
        _note(f"{method.__name__}: {count}", ALLOCATIONS)
        return result

    return counted


def _watch_steps():
    from attngen.integrations.sglang.backend import AttngenBackend
    from attngen.integrations.sglang.drafts import DraftStepsBackend

    for owner, name in [
        (AttngenBackend, "forward_extend"),
        (AttngenBackend, "forward_decode"),
        (AttngenBackend, "init_forward_metadata_out_graph"),
        (AttngenBackend, "init_forward_metadata_in_graph"),
        (DraftStepsBackend, "init_forward_metadata_in_graph"),
    ]:
        setattr(owner, name, _warning_of_waits(_counting_allocations(getattr(owner, name))))


def _watch_layers():
    forward = AttentionBackend.forward

    def watched(backend, q, k, v, layer, batch, *args, **options):
        if not type(backend).__module__.startswith("attngen"):
            return forward(backend, q, k, v, layer, batch, *args, **options)
        is_draft = backend.attention._runner.is_draft_worker
        is_captured = q.is_cuda and torch.cuda.is_current_stream_capturing()
        if is_draft and q.is_cpu and batch.forward_mode.is_decode():
            assert _ends_at_the_new_slots(backend, batch)
        if batch.forward_mode.is_extend() and os.environ.get("SPOILED_PROMPT_LENGTH") == str(len(q)):
            backend.forward_metadata.page_table[0, 0].fill_(-7)
        name = "MIXED" if batch.eager_mixed_as_extend else batch.forward_mode.name
        mode = "draft " * is_draft + name + " graph" * is_captured
        token = _caller.set(f"{mode}:{layer.graph_layer_id}")
        try:
            return forward(backend, q, k, v, layer, batch, *args, **options)
        finally:
            _caller.reset(token)

    AttentionBackend.forward = watched


def _evaluate_in_float64_if_deterministic():
    """In float32 the reference, unlike the kernels, now and then rounds a token otherwise after a cut."""
    evaluate = attend.evaluate

    def chosen(problem, dtype):
        return evaluate(
            problem, torch.float64 if get_exec().deterministic.enable_deterministic_inference else dtype
        )

    attend.evaluate = chosen


def install():
    if torch.cuda.is_available():
        _watch_steps()
    else:
        # So that start-up plans its calls in the library here too.
        planning.sm_of = lambda device: int(os.environ.get("PLANNED_SM", "90"))
        _evaluate_in_float64_if_deterministic()
    _watch_layers()
    for module, names in [
        (attngen, ["attention", "paged_attention"]),
        (attngen.mla, ["decode", "sparse"]),
        (attngen.indexer, ["select", "paged_select"]),
    ]:
        for name in names:
            _count_calls(module, name)
