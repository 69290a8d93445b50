"""Samples the next token of each request that is being generated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.operation import State
from attngen._core.signatures import implemented_by
from attngen._families.generation.operations import DECODER_STEP
from attngen._families.generation.reference.sample import rows_of
from attngen._families.generation.requests import Requests, Tokens
from attngen_families.generation.decoder import DecoderStep, Finished


class Result(NamedTuple):
    """What a request has generated so far."""

    tokens: list[int]
    log_probs: list[float]
    finish_reason: str | None  # "end_token", "stop_word", "length", "invalid_logits" or "bad_value"


class Decoder:
    """Turns logits into tokens for requests that each have a slot, with their own settings and history.

    Requests join and leave between steps. The tensors below never move, so a captured `step` serves them all.

    Args:
        slots: How many requests it can hold.
        vocab_size: Logits in further columns are padding, and are never read.
        max_length: The most tokens of a request, prompt included.
        device: Where the logits will be. The CPU runs the reference.
        pad_token: What a step gives for a row that generates nothing.
        max_end_tokens: The most end tokens of a request.
        max_word_tokens: The most tokens in all bad words of a request, and likewise in its stop words.
        embedding_bias: Whether to keep room for a bias in each slot.

    Attributes:
        tokens: int32 `[slots, max_length]`: each prompt, then the generated tokens.
        lengths: int32 `[slots]`, prompt included.
        prompt_lengths: int32 `[slots]`.
        log_probs: float32 `[slots, max_length]`: of each generated token, at its place in `tokens`.
        cum_log_probs: float32 `[slots]`: their sum.
        finished: uint8 `[slots]`: 0 while a request runs. Its bits are 1 for an end token, 2 for a stop word,
            4 for the length limit, 8 for an empty slot, 16 for logits that hold a NaN or only -inf, and
            32 for a bad value.
    """

    def __init__(
        self,
        slots: int,
        vocab_size: int,
        max_length: int,
        *,
        device: torch.device | str,
        pad_token: int = 0,
        max_end_tokens: int = 8,
        max_word_tokens: int = 64,
        embedding_bias: bool = False,
    ) -> None:
        self._requests = Requests(
            slots,
            vocab_size,
            max_length,
            device=device,
            pad_token=pad_token,
            max_end_tokens=max_end_tokens,
            max_word_tokens=max_word_tokens,
            embedding_bias=embedding_bias,
        )
        tensors = self._requests.tensors
        self.tokens: Tensor = tensors["tokens"]
        self.lengths: Tensor = tensors["lengths"]
        self.prompt_lengths: Tensor = tensors["prompt_lengths"]
        self.log_probs: Tensor = tensors["log_probs"]
        self.cum_log_probs: Tensor = tensors["cum_log_probs"]
        self.finished: Tensor = tensors["finished"]
        numbers = {"vocab_size": self._requests.vocab_size, "pad_token": self._requests.pad_token}
        self._state = State(DecoderStep, tensors | numbers)

    def _add(self, slot: int, prompt: Tokens, *, seed: int | None = None, **options: Any) -> None:
        if seed is None:
            seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        self._requests.add(slot, prompt, seed=seed, **options)

    @implemented_by(_add)
    def add(
        self,
        slot: int,
        prompt: Tokens,
        *,
        max_new_tokens: int | None = None,
        min_new_tokens: int = 0,
        end_tokens: int | Tokens = (),
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        no_repeat_ngram_size: int = 0,
        bad_words: Sequence[Tokens] = (),
        stop_words: Sequence[Tokens] = (),
        embedding_bias: Tensor | None = None,
        top_p_decay: float = 1.0,
        top_p_floor: float = 0.0,
        top_p_reset_token: int | None = None,
    ) -> None:
        """Starts a request in `slot`, in the place of any other. A refused request changes nothing.

        Penalties, n-grams and words all see the prompt too.

        Args:
            slot: From 0.
            prompt: Token ids, fewer than `max_length`. A tensor on the GPU is checked by the first step.
            max_new_tokens: By default, as many as `max_length` leaves room for.
            min_new_tokens: End tokens are banned until this many tokens have been generated.
            end_tokens: Each finishes the request, and stays in its tokens.
            temperature: Divides the logits, after the bias and before the penalties. 0 picks the best token.
            top_k: As in `attngen.sample`.
            top_p: Likewise.
            min_p: Likewise.
            seed: Likewise, with the number of generated tokens as the offset.
            repetition_penalty: Divides the logit of a token that has occurred, or multiplies a negative one.
            presence_penalty: Is subtracted from the logit of such a token.
            frequency_penalty: Likewise, once for each time that it occurred.
            no_repeat_ngram_size: Bans tokens that would repeat a run of this many.
            bad_words: Runs of tokens that are never completed.
            stop_words: Runs of tokens that finish the request, and stay in its tokens.
            embedding_bias: `[vocab_size]`, added to the logits.
            top_p_decay: Multiplies `top_p` after each token.
            top_p_floor: The least that it decays to.
            top_p_reset_token: After this token, `top_p` starts over.
        """

    def remove(self, slot: int) -> None:
        """Empties a slot, whether or not its request has finished."""
        self._requests.remove(slot)

    def step(
        self,
        logits: Tensor,
        slots: Tensor | None = None,
        *,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Tensor:
        """Generates one token for each running request that has a row. It never waits for the GPU.

        Args:
            logits: float32, float16 or bfloat16 `[rows, at least vocab_size]`. Left unchanged.
            slots: int32 `[rows]`: each row's slot, or -1. None may repeat. By default row i is slot i.
            out: Where to write the tokens.
            workspace: Scratch memory of `attngen.workspace_size` bytes.

        Returns:
            int32 `[rows]`: the new tokens, `pad_token` for rows that generated none, and -1 for a bad value.
        """
        rows = rows_of(logits)
        if out is None:
            out = logits.new_empty(rows, dtype=torch.int32)
        DECODER_STEP.run_with(self._state, {"logits": logits.detach(), "out": out, "slots": slots}, workspace)
        return out

    def all_finished(self) -> bool:
        """Whether no request is running. It waits for the GPU."""
        return bool(self.finished.all())

    def result(self, slot: int) -> Result:
        """The new `tokens`, their `log_probs`, and the `finish_reason` or None. It waits for the GPU."""
        slot = self._requests.checked_slot(slot)
        state = self.finished[slot].int(), self.prompt_lengths[slot], self.lengths[slot]
        finished, begin, end = torch.stack(state).tolist()
        if finished & Finished.EMPTY:
            raise ValueError(f"slot {slot} holds no request")
        reason = next((name.lower() for name, bit in Finished.__members__.items() if finished & bit), None)
        return Result(self.tokens[slot, begin:end].tolist(), self.log_probs[slot, begin:end].tolist(), reason)
