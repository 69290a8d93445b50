"""The settings and state of the requests that are being generated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._checks import LARGEST_INT, checked_integer, expect, expect_tensors
from attngen._decoder_operations import DECODER_STEP
from attngen.reference._decoder_arguments import Finished, StepArguments
from attngen.reference._sample import expect_logits
from attngen.reference._settings import LOGITS, SETTINGS, checked_number
from attngen.reference._words import pack_words

Tokens = Sequence[int] | Tensor


class Result(NamedTuple):
    """What a request has generated so far."""

    tokens: list[int]
    log_probs: list[float]
    finish_reason: str | None  # "end_token", "stop_word", "length" or "invalid_logits"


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
            4 for the length limit, 8 for an empty slot and 16 for logits that hold a NaN or only -inf.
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
        slots, max_length = checked_integer("slots", slots, 1), checked_integer("max_length", max_length, 1)
        self._vocab_size = checked_integer("vocab_size", vocab_size, 1)
        self._max_end_tokens = checked_integer("max_end_tokens", max_end_tokens, 0)
        self._max_word_tokens = checked_integer("max_word_tokens", max_word_tokens, 0)
        self._pad_token = checked_integer("pad_token", pad_token, -LARGEST_INT)

        def table(dtype: torch.dtype, value: float, *shape: int) -> Tensor:
            with torch.inference_mode(False):  # or `add` would work in inference mode alone
                return torch.full((slots, *shape), value, dtype=dtype, device=device)

        self.tokens = table(torch.int32, pad_token, max_length)
        self.lengths, self.prompt_lengths = table(torch.int32, 0), table(torch.int32, 0)
        self.log_probs, self.cum_log_probs = table(torch.float32, 0, max_length), table(torch.float32, 0)
        self.finished = table(torch.uint8, int(Finished.EMPTY))
        self._tensors: dict[str, Any] = {
            name: table(setting.dtype, setting.off) for name, setting in SETTINGS.items() if name != "offset"
        } | {
            "tokens": self.tokens,
            "lengths": self.lengths,
            "prompt_lengths": self.prompt_lengths,
            "log_probs": self.log_probs,
            "cum_log_probs": self.cum_log_probs,
            "finished": self.finished,
            "current_top_p": table(torch.float32, 1),
            "max_lengths": table(torch.int32, 0),
            "end_tokens": table(torch.int32, -1, max_end_tokens),
            "bad_words": table(torch.int32, -1, 2, max_word_tokens),
            "stop_words": table(torch.int32, -1, 2, max_word_tokens),
        }
        if embedding_bias:
            self._tensors["embedding_bias"] = table(torch.float32, 0, vocab_size)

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
            prompt: Token ids, fewer than `max_length`. A tensor on the GPU is copied there, unchecked.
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
        settings = {
            "min_new_tokens": min_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "seed": int(torch.randint(2**63 - 1, (), device="cpu")) if seed is None else seed,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "no_repeat_ngram_size": no_repeat_ngram_size,
            "top_p_decay": top_p_decay,
            "top_p_floor": top_p_floor,
            "top_p_reset_token": top_p_reset_token,
        }
        slot, prompt = self._slot(slot), self._prompt(prompt)
        entries: dict[str, Any] = {name: checked_number(name, value) for name, value in settings.items()}
        if top_p_reset_token is not None:
            self._token_list("top_p_reset_token", [top_p_reset_token])
        if entries["top_p_floor"] > entries["top_p"]:
            raise ValueError(f"top_p_floor must be at most top_p, {top_p}, got {top_p_floor}")
        room = self.tokens.shape[1] - len(prompt)
        new_tokens = (
            room if max_new_tokens is None else checked_integer("max_new_tokens", max_new_tokens, 1, room)
        )
        entries |= {
            "tokens": self._pad_token,
            "lengths": len(prompt),
            "prompt_lengths": len(prompt),
            "log_probs": 0,
            "cum_log_probs": 0,
            "finished": 0,
            "current_top_p": entries["top_p"],
            "max_lengths": len(prompt) + new_tokens,
            "end_tokens": self._end_tokens(end_tokens),
            "bad_words": self._words("bad_words", bad_words),
            "stop_words": self._words("stop_words", stop_words),
            "embedding_bias": self._bias(embedding_bias),
        }
        for name, table in self._tensors.items():
            _write(table[slot], entries[name])
        _write(self.tokens[slot, : len(prompt)], prompt)

    def remove(self, slot: int) -> None:
        """Empties a slot, whether or not its request has finished."""
        slot = self._slot(slot)
        self.finished[slot].fill_(int(Finished.EMPTY))
        self.lengths[slot].zero_()
        self.prompt_lengths[slot].zero_()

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
            int32 `[rows]`: the new tokens, and `pad_token` for rows that generated none.
        """
        expect_logits(logits)
        if out is None:
            out = logits.new_empty(logits.shape[0], dtype=torch.int32)
        arguments = StepArguments(
            logits=logits.detach(),
            out=out,
            slots=slots,
            vocab_size=self._vocab_size,
            pad_token=self._pad_token,
            **self._tensors,
        )
        DECODER_STEP.run(arguments, workspace)
        return out

    def all_finished(self) -> bool:
        """Whether no request is running. It waits for the GPU."""
        return bool(self.finished.all())

    def result(self, slot: int) -> Result:
        """The new `tokens`, their `log_probs`, and the `finish_reason` or None. It waits for the GPU."""
        slot = self._slot(slot)
        state = self.finished[slot].int(), self.prompt_lengths[slot], self.lengths[slot]
        finished, begin, end = torch.stack(state).tolist()
        if finished & Finished.EMPTY:
            raise ValueError(f"slot {slot} holds no request")
        reason = next((name.lower() for name, bit in Finished.__members__.items() if finished & bit), None)
        return Result(self.tokens[slot, begin:end].tolist(), self.log_probs[slot, begin:end].tolist(), reason)

    def _slot(self, slot: int) -> int:
        return checked_integer("slot", slot, 0, len(self.tokens) - 1)

    def _token_list(self, name: str, tokens: Tokens) -> list[int]:
        listed = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        if not isinstance(listed, Sequence):
            raise TypeError(f"{name} must be a sequence of token ids, got {type(listed).__name__}")
        what = f"a token of {name}"
        return [checked_integer(what, token, 0, self._vocab_size - 1) for token in listed]

    def _prompt(self, prompt: Tokens) -> Tensor:
        if not isinstance(prompt, Tensor) or prompt.is_cpu:
            prompt = torch.tensor(self._token_list("prompt", prompt), dtype=torch.int32)
        expect("prompt", prompt, (torch.int32, torch.int64), ("tokens",))
        if len(prompt) >= (max_length := self.tokens.shape[1]):
            raise ValueError(
                f"prompt must be shorter than max_length, {max_length}, got {len(prompt)} tokens"
            )
        return prompt

    def _end_tokens(self, end_tokens: int | Tokens) -> Tensor:
        tokens = self._token_list("end_tokens", [end_tokens] if isinstance(end_tokens, int) else end_tokens)
        if (spare := self._max_end_tokens - len(tokens)) < 0:
            raise ValueError(f"end_tokens needs max_end_tokens={len(tokens)} in the constructor")
        return torch.tensor(tokens + [-1] * spare, dtype=torch.int32)

    def _words(self, name: str, words: Sequence[Tokens]) -> Tensor:
        if not isinstance(words, (Sequence, Tensor)):
            raise TypeError(f"{name} must be a sequence of words, got {type(words).__name__}")
        lists = [self._token_list(f"each of {name}", word) for word in words]
        if not all(lists):
            raise ValueError(f"each of {name} must have a token, got an empty one")
        if (count := sum(map(len, lists))) > self._max_word_tokens:
            raise ValueError(f"{name} needs max_word_tokens={count} in the constructor")
        return pack_words(lists, self._max_word_tokens)

    def _bias(self, bias: Tensor | None) -> Tensor | float:
        if bias is None:
            return 0
        if "embedding_bias" not in self._tensors:
            raise ValueError("embedding_bias needs embedding_bias=True in the constructor")
        expect_tensors(embedding_bias=bias)
        expect("embedding_bias", bias, LOGITS, (self._vocab_size,))
        return bias.detach()


def _write(entry: Tensor, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        # Pinned memory would be read later, when the caller may have changed it.
        entry.copy_(value, non_blocking=entry.is_cuda and not value.is_pinned())
    else:
        entry.fill_(value)
