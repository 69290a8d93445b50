"""The operations of the decoder and of beam search. They work on state that the caller owns."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.operation import Operator
from attngen._families.generation.reference.beam_gather import collect_words, gather_beams, trace_beams
from attngen._families.generation.reference.beam_step import beam_step
from attngen._families.generation.reference.decoder_step import decoder_step
from attngen._families.generation.reference.process_logits import process_logits
from attngen_families.generation.beam_search import BeamStep, CollectWords, GatherBeams, TraceBeams
from attngen_families.generation.decoder import DecoderStep, ProcessLogits

PROCESS_LOGITS = Operator(ProcessLogits, on_cpu=process_logits)
DECODER_STEP = Operator(DecoderStep, on_cpu=decoder_step)
BEAM_STEP = Operator(BeamStep, on_cpu=beam_step)
GATHER_BEAMS = Operator(GatherBeams, on_cpu=gather_beams)
TRACE_BEAMS = Operator(TraceBeams, on_cpu=trace_beams)
COLLECT_WORDS = Operator(CollectWords, on_cpu=collect_words)


def gathered(state: dict[str, Any], with_log_probs: bool = True) -> dict[str, Tensor]:
    """The results of `GatherBeams`, in new tensors, from its arguments that describe the search."""
    tokens = state["tokens"]
    by_beam = tokens.shape[:2]
    results = {
        "out_tokens": tokens.new_empty(tokens.shape),
        "out_lengths": tokens.new_empty(by_beam),
        "scores": tokens.new_empty(by_beam, dtype=torch.float32),
        "out_cum_log_probs": tokens.new_empty(by_beam, dtype=torch.float32),
    }
    if with_log_probs:
        results["out_log_probs"] = tokens.new_empty(tokens.shape, dtype=torch.float32)
    GATHER_BEAMS.run(state | results, new=results)
    return results
