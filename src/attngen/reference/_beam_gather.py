"""The final gather of a beam search, and reading TensorRT-LLM's forms of histories and of word lists."""

import ctypes
import math

import torch

from ._beam_arguments import (
    BeamGather,
    BeamTrace,
    WordCollection,
    check_collection_values,
    check_trace_values,
)
from ._beam_step import Request


def gather_beams(arguments: BeamGather) -> None:
    for slot in range(len(arguments.tokens)):
        _gather(Request(arguments, slot))


def _gather(request: Request) -> None:
    entries = [
        (float(request.hypothesis_scores[index]), "hypothesis_", index)
        for index in range(int(request.setting("hypothesis_counts")))
    ]
    if not request.done:
        beams = zip(request.cum_log_probs.tolist(), request.lengths.tolist(), strict=True)
        entries += [(request.score(*beam), "", index) for index, beam in enumerate(beams)]
    entries = sorted((entry for entry in entries if entry[0] > -math.inf), key=lambda entry: -entry[0])

    request.out_tokens[:], request.out_lengths[:] = request.pad_tokens, 0
    request.scores[:] = request.out_cum_log_probs[:] = -math.inf
    if request.out_log_probs is not None:
        request.out_log_probs.zero_()
    for rank, (score, kind, index) in enumerate(entries[: len(request.scores)]):
        length = int(getattr(request, f"{kind}lengths")[index])
        request.scores[rank], request.out_lengths[rank] = score, length
        request.out_cum_log_probs[rank] = getattr(request, f"{kind}cum_log_probs")[index]
        request.out_tokens[rank, :length] = getattr(request, f"{kind}tokens")[index, :length]
        if request.out_log_probs is not None:
            generated = getattr(request, f"{kind}log_probs")[index, request.prompt_lengths : length]
            request.out_log_probs[rank, : len(generated)] = generated


def trace_beams(trace: BeamTrace) -> None:
    check_trace_values(trace)
    for slot, lengths in enumerate(trace.lengths):
        ancestors = torch.arange(len(lengths), device=lengths.device)
        for position in reversed(range(int(lengths.max()))):
            trace.tokens[slot, :, position] = trace.tree_tokens[slot, ancestors, position]
            if trace.log_probs is not None and trace.tree_log_probs is not None:
                trace.log_probs[slot, :, position] = trace.tree_log_probs[slot, ancestors, position]
            ancestors = trace.tree_parents[slot, ancestors, position]


def collect_words(lists: WordCollection) -> None:
    """The addresses are the host's."""
    check_collection_values(lists)
    lists.out.fill_(-1)
    for out, address, width in zip(lists.out, lists.addresses.tolist(), lists.widths.tolist(), strict=True):
        if address and width:
            memory = (ctypes.c_int32 * (2 * width)).from_address(address)
            out[:, :width] = torch.frombuffer(memory, dtype=torch.int32).view(2, width)
