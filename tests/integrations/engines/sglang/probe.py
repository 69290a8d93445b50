"""Notes attngen's calls inside SGLang's workers, as lines of "function [draft] MODE [graph]:layer"."""

import contextvars
import functools
import os
from pathlib import Path

import torch
from sglang.srt.runtime_context import get_exec
from triton.runtime.jit import KernelInterface

import attngen
from attngen._core.planning import active_planner
from attngen._families.attention.reference import attend
from attngen.integrations._serving import planning
from attngen.integrations.sglang.backend import AttngenBackend
from attngen.integrations.sglang.drafts import DraftStepsBackend
from attngen.integrations.sglang.linear.backend import (
    DeltaRuleBackend,
    HybridBackend,
    LinearBackend,
    Mamba2Backend,
)

CALLS = Path("calls.txt")
ALLOCATIONS = Path("allocations.txt")
TRITON_KERNELS = Path("triton.txt")
_caller = contextvars.ContextVar("caller", default="outside")

_FORWARD = "forward_extend", "forward_decode"
_METADATA = "init_forward_metadata_out_graph", "init_forward_metadata_in_graph"
_ATTENTION_LAYERS = [(AttngenBackend, name) for name in _FORWARD]
_ATTENTION_STEPS = [*((AttngenBackend, name) for name in _METADATA), (DraftStepsBackend, _METADATA[1])]
_LINEAR_LAYERS = [*((DeltaRuleBackend, name) for name in _FORWARD), (Mamba2Backend, "forward")]
_LINEAR_STEPS = [(LinearBackend, name) for name in (*_METADATA, "commit")]


def _note(line, path=CALLS):
    with path.open("a") as file:
        print(line, file=file)


def _count_calls(module, name):
    function = getattr(module, name)
    # Start-up plans these before their pool exists. On a CPU nothing else would try the kernels' limits.
    is_planned = module in (attngen.linear, attngen.buffers) and not torch.cuda.is_available()

    @functools.wraps(function)
    def counted(*args, **options):
        result = function(*args, **options)  # one that finds its workspace too small is made again
        if active_planner() is None:
            _note(f"{name} {_caller.get()}")
            if is_planned:
                attngen.explain(function, *args, sm=90, **options)
            if "norm_eps" in options:
                _note(f"fused {name} {_caller.get()}")
            if name.endswith("select") and (options.get("workspace") is None or options.get("out") is None):
                _note(f"allocating {name}")
            if options.get("backend"):
                _note(f"{options['backend']} {name}")
            if options.get("batch_invariant"):
                _note(f"invariant {name}")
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


def _calling_as(batch, layer_id, is_draft, function, /, *args, **options):
    is_captured = torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()
    name = "MIXED" if batch.eager_mixed_as_extend else batch.forward_mode.name
    token = _caller.set(f"{'draft ' * is_draft}{name}{' graph' * is_captured}:{layer_id}")
    try:
        return function(*args, **options)
    finally:
        _caller.reset(token)


def _attention_layer(forward):
    def watched(backend, q, k, v, layer, batch, *args, **options):
        is_draft = backend.attention._runner.is_draft_worker
        if is_draft and q.is_cpu and batch.forward_mode.is_decode():
            assert _ends_at_the_new_slots(backend, batch)
        if batch.forward_mode.is_extend() and os.environ.get("SPOILED_PROMPT_LENGTH") == str(len(q)):
            backend.forward_metadata.page_table[0, 0].fill_(-7)
        args = backend, q, k, v, layer, batch, *args
        return _calling_as(batch, layer.graph_layer_id, is_draft, forward, *args, **options)

    return watched


def _linear_layer(forward):
    def watched(*args, **options):
        layer_id = options["layer"].layer_id if "layer" in options else options["layer_id"]
        return _calling_as(options["forward_batch"], layer_id, False, forward, *args, **options)

    return watched


def _watch(methods, wrapper):
    for owner, name in methods:
        setattr(owner, name, wrapper(getattr(owner, name)))


def _note_triton_kernels():
    with_grid = KernelInterface.__getitem__
    note_once = functools.cache(_note)

    def noted(kernel, grid):
        function = kernel
        while hasattr(function, "fn"):  # under its heuristics and its tuner
            function = function.fn
        note_once(f"{function.__module__}.{function.__name__}", TRITON_KERNELS)
        return with_grid(kernel, grid)

    KernelInterface.__getitem__ = noted


def _note_linear_back_ends():
    create = HybridBackend.__init__

    def noted(hybrid, attention, linear, layers):
        _note(f"linear layers in {type(linear).__module__}")
        create(hybrid, attention, linear, layers)

    HybridBackend.__init__ = noted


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
        _watch(_ATTENTION_LAYERS + _ATTENTION_STEPS, _counting_allocations)
        _watch(_ATTENTION_LAYERS + _ATTENTION_STEPS + _LINEAR_LAYERS + _LINEAR_STEPS, _warning_of_waits)
    else:
        # So that start-up plans its calls in the library here too.
        planning.sm_of = lambda device: int(os.environ.get("PLANNED_SM", "90"))
        _evaluate_in_float64_if_deterministic()
    _watch(_ATTENTION_LAYERS, _attention_layer)
    _watch(_LINEAR_LAYERS, _linear_layer)
    _note_triton_kernels()
    _note_linear_back_ends()
    for module, names in [
        (attngen, ["attention", "paged_attention", "append_kv"]),
        (attngen.mla, ["decode", "sparse"]),
        (attngen.indexer, ["select", "paged_select", "block_maxima"]),
        (attngen.linear, ["causal_conv", "delta_rule", "mamba2", "gated_norm"]),
        (attngen.buffers, ["copy_batch"]),
    ]:
        for name in names:
            _count_calls(module, name)
