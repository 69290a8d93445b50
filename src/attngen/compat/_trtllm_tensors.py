"""Checks TensorRT-LLM's tensors, and views them as attngen's operations take them."""

import math
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import INDEX, checked_integer, expect, expect_device, expect_tensors
from attngen._core.overlap import require_writable
from attngen._families.generation.operations import COLLECT_WORDS, TRACE_BEAMS
from attngen._families.generation.reference.settings import LOGITS

FLOAT = (torch.float32,)
HYPOTHESES = {
    "beam_hyps_output_ids_cba": "hypothesis_tokens",
    "beam_hyps_seq_len_cba": "hypothesis_lengths",
    "beam_hyps_cum_log_probs_cba": "hypothesis_cum_log_probs",
    "beam_hyps_normed_scores_cba": "hypothesis_scores",
    "beam_hyps_num_beams": "hypothesis_counts",
    "beam_hyps_is_done": "done",
}

# Each tensor's dtypes, and its axes: batch, beams, twice the beams, and positions.
_FORMS = {
    "input_lengths sequence_lengths newTokens": (INDEX, "BW"),
    "sequence_limit_length stop_words_lens bad_words_lens no_repeat_ngram_size beam_hyps_num_beams": (
        INDEX,
        "B",
    ),
    "stop_words_list_ptrs bad_words_list_ptrs": ((torch.int64,), "B"),
    "output_token_ids parent_ids": (INDEX, "BWS"),
    "finished_input finished_output": ((torch.uint8,), "BW"),
    "cum_log_probs": (FLOAT, "BW"),
    "output_log_probs": (FLOAT, "BWS"),
    "beam_hyps_output_ids_cba": (INDEX, "BHS"),
    "beam_hyps_seq_len_cba": (INDEX, "BH"),
    "beam_hyps_cum_log_probs_cba beam_hyps_normed_scores_cba": (FLOAT, "BH"),
    "beam_hyps_log_probs_cba": (FLOAT, "BHS"),
    "beam_hyps_min_normed_scores": (FLOAT, "B"),
    "beam_hyps_is_done": ((torch.uint8, torch.bool), "B"),
}
_FORM_OF = {name: form for names, form in _FORMS.items() for name in names.split()}


class Tensors:
    """A call's tensors by TensorRT-LLM's names, all checked. Absent ones are None."""

    def __init__(self, given: dict[str, Any], batch: int, beams: int) -> None:
        self.batch, self.beams, self._tensors = batch, beams, dict(given)
        self.require("output_token_ids", "sequence_lengths", "end_id")
        tokens = given["output_token_ids"]
        self.device, self.max_length = tokens.device, tokens.numel() // (batch * beams)
        expect_device(self.device, **given)
        sizes = {"B": batch, "W": beams, "H": 2 * beams, "S": self.max_length}
        for name, (dtypes, axes) in _FORM_OF.items():
            self._tensors[name] = _viewed(name, given.get(name), dtypes, [sizes[axis] for axis in axes])

        # Upstream reads the first `batch` of these, whatever their shape.
        end_id = given["end_id"]
        self._tensors["end_id"] = _viewed("end_id", end_id, INDEX, [max(end_id.numel(), batch)])[:batch]
        tiled = given.get("output_log_probs_tiled")
        expect("output_log_probs_tiled", tiled, FLOAT, (self.max_length, "batch", beams))
        if tiled is not None and tiled.shape[1] < batch:
            raise ValueError(
                f"output_log_probs_tiled must have room for a batch of {batch}, got {tiled.shape[1]}"
            )
        self.tree_log_probs = self.output_log_probs if tiled is None else tiled[:, :batch].permute(1, 2, 0)

    def __getattr__(self, name: str) -> Any:
        return self._tensors[name]

    def require(self, *names: str) -> None:
        expect_tensors(**{name: self._tensors[name] for name in names})

    def require_writable(self, *names: str) -> None:
        """Of those that are written after the last launch, which no operation checks."""
        for name in names:
            require_writable(name, self._tensors[name])

    def bias(self, vocab: int, padded_vocab: int) -> Tensor | None:
        bias: Tensor | None = self.embedding_bias
        expect("embedding_bias", bias, LOGITS, (padded_vocab,), (vocab,))
        return None if bias is None else bias[:vocab].expand(self.batch, vocab)

    def words(self, kind: str, finished: Tensor) -> Tensor | None:
        """The "stop" or "bad" words, from their addresses."""
        width, addresses = self._tensors[f"max_{kind}_words_len"], self._tensors[f"{kind}_words_list_ptrs"]
        if checked_integer(f"max_{kind}_words_len", width, 0) == 0:
            return None
        self.require(f"{kind}_words_list_ptrs", f"{kind}_words_lens")
        out: Tensor = addresses.new_empty((self.batch, 2, width), dtype=torch.int32)
        widths = self._tensors[f"{kind}_words_lens"]
        COLLECT_WORDS.run({"addresses": addresses, "widths": widths, "out": out, "finished": finished})
        return out

    def tree(self) -> dict[str, Any]:
        return {
            "tree_tokens": self.output_token_ids,
            "tree_parents": self.parent_ids,
            "tree_log_probs": self.tree_log_probs,
        }

    def beam_state(self, length_penalty: Tensor, use_hypotheses: bool, finished: Tensor) -> dict[str, Any]:
        """What the beam operations share. The tokens and log-probabilities are traced into new tensors."""
        self.require("parent_ids", "input_lengths", "cum_log_probs", *(HYPOTHESES if use_hypotheses else ()))
        tokens = self.output_token_ids.new_zeros(self.output_token_ids.shape)
        log_probs = (
            None if self.tree_log_probs is None else tokens.new_empty(tokens.shape, dtype=torch.float32)
        )
        state = {
            "finished": finished,
            "tokens": tokens,
            "log_probs": log_probs,
            "lengths": self.sequence_lengths,
        }
        TRACE_BEAMS.run(state | self.tree())
        state |= {
            "cum_log_probs": self.cum_log_probs,
            "prompt_lengths": self.input_lengths[:, 0],
            "pad_tokens": self.end_id,
            "length_penalty": length_penalty,
        }
        if use_hypotheses:
            names = HYPOTHESES | (
                {} if log_probs is None else {"beam_hyps_log_probs_cba": "hypothesis_log_probs"}
            )
            for theirs, ours in names.items():
                tensor = self._tensors[theirs]
                state[ours] = tensor if tensor is None or tensor.ndim == 1 else tensor[:, : self.beams]
        return state


def _viewed(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: list[int]) -> Any:
    """Upstream takes addresses, so a contiguous tensor may have any shape of the right size."""
    if isinstance(tensor, Tensor) and tensor.numel() == math.prod(shape) and tensor.is_contiguous():
        tensor = tensor.view(shape)
    expect(name, tensor, dtypes, tuple(shape))
    return tensor
