"""The beam search operations. They keep no state, and work on tensors that the caller owns."""

from typing import Any

import torch

from attngen._operation import Operation
from attngen.reference._beam_arguments import (
    BeamGather,
    BeamStep,
    BeamTrace,
    WordCollection,
    check_collection_values,
    check_step_values,
    check_trace_values,
)
from attngen.reference._beam_gather import collect_words, gather_beams, trace_beams
from attngen.reference._beam_step import beam_step

_SEQUENCES = ("tokens", "lengths", "cum_log_probs", "log_probs")

BEAM_STEP = Operation(
    "beam_step",
    BeamStep,
    writes=(
        *("out", "parents", "finished", "done", "worst_scores"),
        *("cache_indirection", "next_cache_indirection"),
        *_SEQUENCES,
        *(f"hypothesis_{name}" for name in (*_SEQUENCES, "scores", "counts")),
        *("tree_tokens", "tree_parents", "tree_log_probs"),
    ),
    on_cpu=beam_step,
    check_values=check_step_values,
)
GATHER_BEAMS = Operation(
    "gather_beams",
    BeamGather,
    writes=("scores", *(f"out_{name}" for name in _SEQUENCES)),
    on_cpu=gather_beams,
)
TRACE_BEAMS = Operation(
    "trace_beams",
    BeamTrace,
    writes=("tokens", "log_probs"),
    on_cpu=trace_beams,
    check_values=check_trace_values,
)
COLLECT_WORDS = Operation(
    "collect_words",
    WordCollection,
    writes=("out",),
    on_cpu=collect_words,
    check_values=check_collection_values,
)


def gathered(state: dict[str, Any], with_log_probs: bool = True) -> BeamGather:
    """Gathers into new tensors, from the fields of a `BeamGather` that describe the search."""
    shape, device = state["tokens"].shape, state["tokens"].device
    arguments = BeamGather(
        torch.empty(shape[:2], dtype=torch.float32, device=device),
        torch.empty(shape, dtype=torch.int32, device=device),
        torch.empty(shape[:2], dtype=torch.int32, device=device),
        torch.empty(shape[:2], dtype=torch.float32, device=device),
        torch.empty(shape, dtype=torch.float32, device=device) if with_log_probs else None,
        **state,
    )
    GATHER_BEAMS.run(arguments)
    return arguments
