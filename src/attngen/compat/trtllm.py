"""TensorRT-LLM's `DynamicDecodeOp` and `gather_tree`, with their arguments, on attngen's kernels."""

from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import INDEX, checked_integer, expect, expect_tensors
from attngen._core.overlap import is_same_view, require_apart
from attngen._core.several_launches import several_launches
from attngen._families.generation.operations import BEAM_STEP, DECODER_STEP, PROCESS_LOGITS, gathered
from attngen._families.generation.reference.beam_step import DONE
from attngen._families.generation.reference.sample import NO_TOKEN
from attngen._families.generation.reference.settings import LOGITS
from attngen.compat._trtllm_settings import settings_of
from attngen.compat._trtllm_tensors import FLOAT, Tensors
from attngen_families.generation.beam_search import MAX_BEAMS
from attngen_families.generation.decoder import Finished

__all__ = ["DynamicDecodeOp", "gather_tree"]


class DynamicDecodeOp:
    """Samples, or searches beams, in tensors that the caller owns."""

    def __init__(
        self,
        max_batch_size: int,
        max_beam_width: int,
        vocab_size: int,
        vocab_size_padded: int,
        tensor_para_size: int,
        pipeline_para_size: int,
        scalar_type: torch.dtype,
    ) -> None:
        self._max_batch = checked_integer("max_batch_size", max_batch_size, 1)
        self._max_beams = checked_integer("max_beam_width", max_beam_width, 1, MAX_BEAMS)
        self._vocab = checked_integer("vocab_size", vocab_size, 1)
        self._padded_vocab = checked_integer("vocab_size_padded", vocab_size_padded, vocab_size)
        checked_integer("pipeline_para_size", pipeline_para_size, 1)
        if vocab_size_padded % checked_integer("tensor_para_size", tensor_para_size, 1):
            raise ValueError(
                f"vocab_size_padded must be a multiple of tensor_para_size, {tensor_para_size}, "
                f"got {vocab_size_padded}"
            )
        if scalar_type not in LOGITS:
            raise ValueError(f"scalar_type must be float32, float16 or bfloat16, got {scalar_type}")
        self._dtype = scalar_type
        self._batch = self._beams = 0
        self._settings: dict[str, Tensor] = {}

    def setup(
        self,
        batch_size: int,
        beam_width: int,
        runtime_top_k: Tensor | None,
        runtime_top_p: Tensor | None,
        temperature: Tensor | None,
        repetition_penalty: Tensor | None,
        presence_penalty: Tensor | None,
        frequency_penalty: Tensor | None,
        min_length: Tensor | None,
        length_penalty: Tensor | None,
        early_stopping: Tensor | None,
        beam_search_diversity_rate: Tensor | None,
        random_seed: Tensor | None,
        top_p_decay: Tensor | None,
        top_p_min: Tensor | None,
        top_p_reset_ids: Tensor | None,
        output_log_probs: bool,
        cum_log_probs: bool,
    ) -> None:
        """Starts a batch. Each tensor is `[1]` or `[batch_size]`, on any device.

        The last two arguments are hints: `forward` fills whichever log-probabilities it is given.
        """
        batch = checked_integer("batch_size", batch_size, 1, self._max_batch)
        beams = checked_integer("beam_width", beam_width, 1, self._max_beams)
        self._settings = settings_of(batch, locals())
        self._batch, self._beams = batch, beams

    def forward(
        self,
        logits: Tensor,
        step: int,
        max_input_length: int,
        max_attention_window: int,
        sink_token_length: int,
        ite: int,
        local_batch_size: int,
        end_id: Tensor,
        embedding_bias: Tensor | None,
        input_lengths: Tensor | None,
        sequence_limit_length: Tensor | None,
        stop_words_list_ptrs: Tensor | None,
        stop_words_lens: Tensor | None,
        max_stop_words_len: int,
        bad_words_list_ptrs: Tensor | None,
        bad_words_lens: Tensor | None,
        max_bad_words_len: int,
        no_repeat_ngram_size: Tensor | None,
        src_cache_indirection: Tensor | None,
        output_token_ids: Tensor,
        newTokens: Tensor,
        finished_input: Tensor | None,
        finished_output: Tensor | None,
        sequence_lengths: Tensor | None,
        cum_log_probs: Tensor | None,
        output_log_probs: Tensor | None,
        output_log_probs_tiled: Tensor | None,
        parent_ids: Tensor | None,
        tgt_cache_indirection: Tensor | None,
        beam_hyps_output_ids_cba: Tensor | None,
        beam_hyps_seq_len_cba: Tensor | None,
        beam_hyps_cum_log_probs_cba: Tensor | None,
        beam_hyps_normed_scores_cba: Tensor | None,
        beam_hyps_log_probs_cba: Tensor | None,
        beam_hyps_min_normed_scores: Tensor | None,
        beam_hyps_num_beams: Tensor | None,
        beam_hyps_is_done: Tensor | None,
        use_beam_hyps: bool,
    ) -> Tensor:
        """Takes one step, at the positions that `sequence_lengths` gives.

        Returns:
            bool `[1]` on the CPU: whether every beam has finished. Finding out waits for the GPU. Without
            `sequence_limit_length` or `finished_output` it is false, and nothing waits.
        """
        given = dict(locals())
        if not self._settings:
            raise RuntimeError("setup must be called before forward")
        if ite != 0 or local_batch_size != self._batch:
            raise ValueError(
                f"ite must be 0 and local_batch_size {self._batch}, got {ite} and {local_batch_size}"
            )
        expect_tensors(logits=logits, newTokens=newTokens)
        expect("logits", logits, (self._dtype,), (self._batch, self._beams, self._padded_vocab))
        tensors = Tensors(given, self._batch, self._beams)
        if output_log_probs is not None and output_log_probs_tiled is not None:
            tensors.require_writable("output_log_probs")
            require_apart(
                "output_log_probs", tensors.output_log_probs, output_log_probs_tiled=tensors.tree_log_probs
            )
        self._settings = {name: values.to(tensors.device) for name, values in self._settings.items()}

        choose = self._sample if self._beams == 1 else self._search
        histories, finished = choose(logits.detach().flatten(0, 1), tensors)
        if tensors.finished_output is not None and finished is not tensors.finished_output:
            tensors.finished_output.copy_(finished)
        newest = (tensors.sequence_lengths[..., None] - 1).clamp(0, tensors.max_length - 1)
        tokens = histories.gather(2, newest.long())[..., 0]
        tensors.newTokens.copy_(tokens.masked_fill_(finished >= Finished.BAD_VALUE, NO_TOKEN))
        if output_log_probs is not None and output_log_probs_tiled is not None:
            tensors.output_log_probs.copy_(tensors.tree_log_probs)

        can_tell = sequence_limit_length is not None and finished_output is not None
        stopped = DONE | Finished.INVALID_LOGITS | Finished.BAD_VALUE
        return torch.tensor([can_tell and bool((tensors.finished_output & stopped).all())], device="cpu")

    def _processing(self, tensors: Tensors, finished: Tensor, *others: str) -> dict[str, Any]:
        names = (
            "temperature",
            "repetition_penalty",
            "presence_penalty",
            "frequency_penalty",
            "min_new_tokens",
        )
        return {name: self._settings[name] for name in (*names, *others)} | {
            "lengths": tensors.sequence_lengths.flatten(),
            "prompt_lengths": None if tensors.input_lengths is None else tensors.input_lengths.flatten(),
            "embedding_bias": tensors.bias(self._vocab, self._padded_vocab),
            "end_tokens": tensors.end_id[:, None],
            "no_repeat_ngram_size": tensors.no_repeat_ngram_size,
            "bad_words": tensors.words("bad", finished),
            "allows_virtual_tokens": True,
        }

    @several_launches
    def _sample(self, logits: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        names = ("top_k", "top_p", "current_top_p", "seed", "top_p_decay", "top_p_floor", "top_p_reset_token")
        tensors.require_writable("finished_output")
        before, finished = tensors.finished_input, tensors.finished_output
        if before is not None and not is_same_view(before, finished):
            finished = before.clone()  # so that a refused step leaves finished_output alone
        elif finished is None:
            finished = logits.new_zeros((self._batch, 1), dtype=torch.uint8)
        arguments = {
            "logits": logits,
            "out": tensors.newTokens[:, 0],
            "finished": finished[:, 0],
            "vocab_size": self._vocab,
            "tokens": tensors.output_token_ids[:, 0],
            "stop_words": tensors.words("stop", finished),
            "max_lengths": tensors.sequence_limit_length,
            "log_probs": None if tensors.tree_log_probs is None else tensors.tree_log_probs[:, 0],
            "cum_log_probs": None if tensors.cum_log_probs is None else tensors.cum_log_probs[:, 0],
            "drop_end_token": True,
            **self._processing(tensors, finished, *names),
        }
        DECODER_STEP.run(arguments)
        return tensors.output_token_ids, finished

    @several_launches
    def _search(self, logits: Tensor, tensors: Tensors) -> tuple[Tensor, Tensor]:
        tensors.require("src_cache_indirection", "tgt_cache_indirection", "finished_output")
        window = checked_integer("max_attention_window", tensors.max_attention_window, 1)
        sink = checked_integer("sink_token_length", tensors.sink_token_length, 0, window - 1)
        for name in ("src_cache_indirection", "tgt_cache_indirection"):
            expect(name, getattr(tensors, name), INDEX, (self._batch, self._beams, window))
        finished = tensors.finished_output
        state = tensors.beam_state(self._settings["length_penalty"], tensors.use_beam_hyps, finished)
        histories: Tensor = state["tokens"]
        processed = logits.new_empty((len(logits), self._vocab), dtype=torch.float32)
        processing = {
            "logits": logits,
            "out": processed,
            "tokens": histories.flatten(0, 1),
            "rows_per_setting": self._beams,
            "finished": finished.flatten(),
        }
        PROCESS_LOGITS.run(processing | self._processing(tensors, finished))
        arguments = {
            "logits": processed,
            "out": tensors.newTokens,
            "end_tokens": tensors.end_id[:, None],
            "stop_words": tensors.words("stop", finished),
            "max_lengths": tensors.sequence_limit_length,
            "diversity_rate": self._settings["diversity_rate"],
            "early_stopping": self._settings["early_stopping"],
            "cache_indirection": tensors.src_cache_indirection,
            "next_cache_indirection": tensors.tgt_cache_indirection,
            "kept_tokens": sink,
            "ring_size": window,
            "trtllm_rules": True,
            "worst_scores": tensors.beam_hyps_min_normed_scores if tensors.use_beam_hyps else None,
            **tensors.tree(),
            **state,
        }
        BEAM_STEP.run(arguments)
        return histories, finished


def gather_tree(
    sequence_lengths: Tensor,
    output_ids: Tensor,
    parent_ids: Tensor,
    end_ids: Tensor,
    tiled_input_lengths: Tensor,
    cum_log_probs: Tensor,
    log_probs: Tensor | None,
    log_probs_tiled: Tensor | None,
    beam_hyps_output_ids_cba: Tensor | None,
    beam_hyps_seq_len_cba: Tensor | None,
    beam_hyps_cum_log_probs_cba: Tensor | None,
    beam_hyps_normed_scores_cba: Tensor | None,
    beam_hyps_log_probs_cba: Tensor | None,
    beam_hyps_min_normed_scores: Tensor | None,
    beam_hyps_num_beams: Tensor | None,
    beam_hyps_is_done: Tensor | None,
    finished: Tensor | None,
    length_penalty: Tensor,
    batch_size: int,
    beam_width: int,
    max_seq_len: int,
    use_beam_hyps: bool,
) -> Tensor:
    """Ends a beam search. Returns the best sequences, shaped like `output_ids` and padded with the end id.

    `sequence_lengths`, `cum_log_probs` and `log_probs` become theirs, the last without the prompt.
    """
    given = dict(locals()) | {
        "output_token_ids": output_ids,
        "end_id": end_ids,
        "finished_output": finished,
        "input_lengths": tiled_input_lengths,
        "output_log_probs": log_probs,
        "output_log_probs_tiled": log_probs_tiled,
    }
    expect_tensors(length_penalty=given.pop("length_penalty"))
    batch = checked_integer("batch_size", batch_size, 1)
    beams = checked_integer("beam_width", beam_width, 2, MAX_BEAMS)
    tensors = Tensors(given, batch, beams)
    checked_integer("max_seq_len", max_seq_len, tensors.max_length, tensors.max_length)
    expect("length_penalty", length_penalty, FLOAT, (1,), (batch,))
    if log_probs is not None and use_beam_hyps:
        tensors.require("beam_hyps_log_probs_cba")
    tensors.require_writable("sequence_lengths", "cum_log_probs", "output_log_probs")
    marks = (
        output_ids.new_zeros((batch, beams), dtype=torch.uint8)
        if finished is None
        else tensors.finished_output & Finished.BAD_VALUE
    )

    @several_launches
    def gather() -> dict[str, Tensor]:
        state = tensors.beam_state(length_penalty.to(tensors.device).expand(batch), use_beam_hyps, marks)
        return gathered(state, with_log_probs=log_probs is not None)

    found = gather()
    tensors.sequence_lengths.copy_(found["out_lengths"])
    tensors.cum_log_probs.copy_(found["out_cum_log_probs"])
    if log_probs is not None:
        tensors.output_log_probs.copy_(found["out_log_probs"])
    return found["out_tokens"]
