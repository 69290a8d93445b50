"""The beam search operations. They keep no state, and work on tensors that the caller owns."""

from typing import Any

import torch

from attngen._core.old_operation import Operation
from attngen._families.generation.reference.beam_arguments import (
    GATHER_WRITES,
    STEP_WRITES,
    BeamGather,
    BeamStep,
    BeamTrace,
    WordCollection,
)
from attngen._families.generation.reference.beam_gather import collect_words, gather_beams, trace_beams
from attngen._families.generation.reference.beam_step import beam_step

BEAM_STEP = Operation("beam_step", BeamStep, writes=STEP_WRITES, on_cpu=beam_step)
GATHER_BEAMS = Operation("gather_beams", BeamGather, writes=GATHER_WRITES, on_cpu=gather_beams)
TRACE_BEAMS = Operation(
    "trace_beams", BeamTrace, writes=("tokens", "log_probs", "finished"), on_cpu=trace_beams
)
COLLECT_WORDS = Operation("collect_words", WordCollection, writes=("out", "finished"), on_cpu=collect_words)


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
