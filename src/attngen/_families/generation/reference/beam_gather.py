"""The final gather of a beam search, and reading TensorRT-LLM's forms of histories and of word lists."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import expect_within
from attngen._core.declared import checked
from attngen._families.generation.reference.beam_checks import check_gather, is_bad, is_running
from attngen._families.generation.reference.beam_step import Request
from attngen._families.generation.reference.sample import NO_TOKEN
from attngen_families.generation.beam_search import CollectWords, GatherBeams, TraceBeams


def gather_beams(**given: Any) -> None:
    check_gather(call := checked(GatherBeams, given))
    for slot in range(call.size.slots):
        (_give_bad_result if is_bad(call.finished, slot) else _gather)(Request(call, slot))


def _give_bad_result(request: Request) -> None:
    request.out_tokens[:], request.out_lengths[:] = NO_TOKEN, 0
    for table in (request.scores, request.out_cum_log_probs, request.out_log_probs):
        if table is not None:
            table.fill_(math.nan)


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


def trace_beams(**given: Any) -> None:
    trace = checked(TraceBeams, given)
    paths = [_paths(trace, slot) for slot in range(len(trace.lengths))]
    for slot, path in enumerate(paths):
        length = path.shape[1]
        trace.tokens[slot, :, :length] = trace.tree_tokens[slot].gather(0, path)
        if trace.log_probs is not None and trace.tree_log_probs is not None:
            trace.log_probs[slot, :, :length] = trace.tree_log_probs[slot].gather(0, path)


def _paths(trace: TraceBeams, slot: int) -> Tensor:
    """Each beam's ancestor at each position."""
    _, width, max_length = trace.tokens.shape
    is_checked, lengths = is_running(trace.finished, slot), trace.lengths[slot]
    if is_checked:
        expect_within("lengths", lengths, 0, max_length + 1)
    length = int(lengths.max().clamp(0, max_length))
    paths = torch.arange(width, device=lengths.device)[:, None].repeat(1, length)
    for position in reversed(range(1, length)):
        parents = trace.tree_parents[slot, paths[:, position], position]
        if is_checked:
            expect_within("tree_parents", parents, 0, width)
        paths[:, position - 1] = parents.clamp(0, width - 1)
    return paths


def collect_words(**given: Any) -> None:
    """The addresses are the host's."""
    lists = checked(CollectWords, given)
    by_slot = enumerate(zip(lists.addresses.tolist(), lists.widths.tolist(), strict=True))
    used = {slot: each for slot, each in by_slot if all(each) and is_running(lists.finished, slot)}
    for slot, (address, _) in used.items():
        expect_within("widths of word lists", lists.widths[slot], 0, lists.out.shape[2] + 1)
        if address < 0 or address % 4:
            raise ValueError(f"addresses must be positive multiples of 4, or 0, got {address}")
    lists.out.fill_(-1)
    for slot, (address, width) in used.items():
        memory = (ctypes.c_int32 * (2 * width)).from_address(address)
        lists.out[slot, :, :width] = torch.frombuffer(memory, dtype=torch.int32).view(2, width)
