"""Counts attngen's calls by layer, and their allocations.

On the CPU, the library also checks each call as it would on an H100.
"""

import collections
import functools
import inspect
import logging
import sys

import torch
from triton.runtime import Autotuner, Heuristics, JITFunction

import attngen
import attngen.linear
from attngen.integrations._serving import planning
from attngen.integrations.vllm import attention, indexer, latent, latent_cache, sparse
from attngen.integrations.vllm.linear import layer as linear_layer
from attngen.integrations.vllm.linear import metadata as linear_metadata

calls = collections.defaultdict(collections.Counter)
alarms = []
notes = []  # all that attngen logs
replays = []
grouped = []  # how many requests each step's groups have
captured_sharing = []
checkpoints = []  # how many requests of each step have one
allocations = collections.Counter()
_WATCHED = {
    attngen: "attention paged_attention append_kv",
    attngen.mla: "append decode prefill sparse",
    attngen.indexer: "paged_select select block_maxima",
    attngen.linear: "causal_conv delta_rule mamba2 gated_norm",
}
_WITHOUT_SCRATCH = ("append_kv", "append", "causal_conv", "gated_norm", "block_maxima")
# All that vLLM calls in a layer, but for MLA's prompts, whose keys the model's own projection allocates.
_ALLOCATING_NOTHING = {
    attention.Impl: "do_kv_cache_update prepare_and_append forward",
    latent_cache.LatentCache: "do_kv_cache_update",
    latent.LatentImpl: "forward_mqa",
    sparse.SparseImpl: "forward_mqa",
    indexer.Indexer: "choose",
    linear_layer.ServedLayer: "_serve",
}


def _calling_layer():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if frame.f_code.co_name == "sparse_attn_indexer":
            return frame.f_locals["name"]
        caller = frame.f_locals.get("self")
        if isinstance(caller, linear_layer.ServedLayer) or hasattr(caller, "swa_cache_layer"):
            return caller.prefix
        for name in ("layer", "attn_layer", "self"):
            if layer_name := getattr(frame.f_locals.get(name), "layer_name", None):
                return layer_name
    return ""


def _without_memory(argument):
    """A projection has weights, which a plan cannot be run through."""
    if not callable(argument):
        return argument
    return lambda x: x.new_empty(len(x), argument(torch.zeros(1, x.shape[1], dtype=x.dtype)).shape[1])


def _first_tensor(args):
    return args[0][0] if isinstance(args[0], tuple) else args[0]


def _watched(name, function):
    def call(*args, **options):
        if not _first_tensor(args).is_meta:
            calls[name][_calling_layer()] += 1
            if options.get("batch_invariant"):
                calls[f"invariant {name}"][_calling_layer()] += 1
            if options.get("shared_prefixes") is not None:
                calls["shared_prefixes"][_calling_layer()] += 1
                captured_sharing.append(_is_capturing(args[0]))
            if name == "append_kv" and "rope" in options:
                calls["fused append"][_calling_layer()] += 1
            if "draft_slots" in options:
                calls["draft_slots"][_calling_layer()] += 1
            if _first_tensor(args).is_cpu:
                attngen.explain(function, *map(_without_memory, args), sm=90, **options)
                # Kimi's MLA prompts come this way in place of `prefill`, and must return new tensors.
                caller = inspect.currentframe().f_back.f_locals.get("self")
                takes_none = name in _WITHOUT_SCRATCH or isinstance(caller, latent.LatentPrefill)
                allocations[name] += not takes_none and "workspace" not in options
                allocations[name] += (
                    bool(options.get("return_softmax")) and options.get("softmax_out") is None
                )
        return function(*args, **options)

    return call


def _is_capturing(tensor):
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _counting_groups(find):
    def call(*args, **options):
        groups = find(*args, **options)
        if not groups.is_meta and not _is_capturing(groups):
            grouped.append(int((groups[:, 0] >= 0).sum()))
        return groups

    return call


def _counting_checkpoints(build):
    def call(builder, common_prefix_len, common_attn_metadata, *args, **more):
        checkpoints.append(len(common_attn_metadata.mamba_prefill_checkpoints or ()))
        return build(builder, common_prefix_len, common_attn_metadata, *args, **more)

    return call


def _linear_triton_kernels():
    """Those of vLLM's linear layers that have been compiled. The interpreter keeps no record."""
    folders = ("vllm.model_executor.layers.mamba.", "vllm.third_party.flash_linear_attention.")
    found = []
    for module in [module for name, module in list(sys.modules.items()) if name.startswith(folders)]:
        for name, kernel in vars(module).items():
            while isinstance(kernel, Autotuner | Heuristics):
                kernel = kernel.fn
            if isinstance(kernel, JITFunction) and any(cache[0] for cache in kernel.device_caches.values()):
                found.append(name)
    return found


def _allocations_so_far():
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)  # which is empty without a GPU


def _counting_allocations(method):
    @functools.wraps(method)
    def call(*args, **options):
        before = _allocations_so_far()
        result = method(*args, **options)
        allocations[method.__qualname__] += _allocations_so_far() - before
        return result

    return call


def _note_alarm(record):
    notes.append(record.getMessage())
    if record.levelno >= logging.ERROR:
        alarms.append(notes[-1])
    return True


def start_up_is_over(worker):
    replays.clear()
    grouped.clear()
    checkpoints.clear()
    allocations.clear()


def seen(worker):
    by_layer = {name: dict(counts) for name, counts in calls.items()}
    return {
        "calls": by_layer,
        "alarms": list(alarms),
        "replays": len(replays),
        "most_grouped": max(grouped, default=0),
        "captured_sharing": any(captured_sharing),
        "checkpoints": sum(checkpoints),
        "linear_triton_kernels": _linear_triton_kernels(),
        "is_compiled": bool(worker.vllm_config.compilation_config.mode),
        "allocations": dict(allocations),
    }


def start():
    for module, names in _WATCHED.items():
        for name in names.split():
            setattr(module, name, _watched(name, getattr(module, name)))
    attngen.find_shared_prefixes = _counting_groups(attngen.find_shared_prefixes)
    linear_metadata.Builder.build = _counting_checkpoints(linear_metadata.Builder.build)
    for owner, names in _ALLOCATING_NOTHING.items():
        for name in names.split():
            setattr(owner, name, _counting_allocations(getattr(owner, name)))
    logging.getLogger("vllm.attngen").addFilter(_note_alarm)  # vLLM would remove a handler
    replay = torch.cuda.CUDAGraph.replay
    torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(None), replay(graph))[1]
    if not torch.cuda.is_available():
        planning.sm_of = lambda device: 90
