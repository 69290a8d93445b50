"""The table of requests behind a `Decoder` or a `BeamSearch`: it checks each one, and keeps it in a slot."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attngen._core.checks import LARGEST_INT, checked_integer, expect, expect_tensors
from attngen._families.generation.reference.settings import LOGITS, SLOT_SETTINGS, checked_number, dtype_of
from attngen._families.generation.reference.words import pack_words
from attngen_families.generation.decoder import Finished

Tokens = Sequence[int] | Tensor


class Requests:
    """Takes the arguments of `Decoder`. `tensors` have a row for each slot, and `DecoderStep`'s names."""

    def __init__(
        self,
        slots: int,
        vocab_size: int,
        max_length: int,
        *,
        device: torch.device | str,
        pad_token: int,
        max_end_tokens: int,
        max_word_tokens: int,
        embedding_bias: bool,
    ) -> None:
        slots, max_length = checked_integer("slots", slots, 1), checked_integer("max_length", max_length, 1)
        self.vocab_size = checked_integer("vocab_size", vocab_size, 1)
        self._max_end_tokens = checked_integer("max_end_tokens", max_end_tokens, 0)
        self._max_word_tokens = checked_integer("max_word_tokens", max_word_tokens, 0)
        self.pad_token = checked_integer("pad_token", pad_token, -LARGEST_INT)

        table = partial(new_table, slots, device)
        self.tensors: dict[str, Any] = {
            name: table(dtype_of(setting), value=setting.off) for name, setting in SLOT_SETTINGS.items()
        } | {
            "tokens": table(torch.int32, max_length, value=pad_token),
            "lengths": table(torch.int32),
            "prompt_lengths": table(torch.int32),
            "log_probs": table(torch.float32, max_length),
            "cum_log_probs": table(torch.float32),
            "finished": table(torch.uint8, value=int(Finished.EMPTY)),
            "current_top_p": table(torch.float32, value=1),
            "max_lengths": table(torch.int32),
            "end_tokens": table(torch.int32, max_end_tokens, value=-1),
            "bad_words": table(torch.int32, 2, max_word_tokens, value=-1),
            "stop_words": table(torch.int32, 2, max_word_tokens, value=-1),
        }
        if embedding_bias:
            self.tensors["embedding_bias"] = table(torch.float32, vocab_size)
        self.tokens: Tensor = self.tensors["tokens"]

    def add(
        self,
        slot: int,
        prompt: Tokens,
        *,
        max_new_tokens: int | None = None,
        end_tokens: int | Tokens = (),
        bad_words: Sequence[Tokens] = (),
        stop_words: Sequence[Tokens] = (),
        embedding_bias: Tensor | None = None,
        **settings: Any,
    ) -> None:
        """Checks everything before it writes anything. A setting that is left out is off."""
        slot, prompt = self.checked_slot(slot), self._prompt(prompt)
        entries: dict[str, Any] = {name: setting.off for name, setting in SLOT_SETTINGS.items()}
        entries |= {name: checked_number(name, value) for name, value in settings.items()}
        if settings.get("top_p_reset_token") is not None:
            self._token_list("top_p_reset_token", [settings["top_p_reset_token"]])
        if entries["top_p_floor"] > entries["top_p"]:
            top_p, floor = settings.get("top_p"), settings["top_p_floor"]
            raise ValueError(f"top_p_floor must be at most top_p, {top_p}, got {floor}")
        room = self.tokens.shape[1] - len(prompt)
        new_tokens = (
            room if max_new_tokens is None else checked_integer("max_new_tokens", max_new_tokens, 1, room)
        )
        entries |= {
            "tokens": self.pad_token,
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
        for name, table in self.tensors.items():
            _write(table[slot], entries[name])
        _write(self.tokens[slot, : len(prompt)], prompt)

    def remove(self, slot: int) -> None:
        slot = self.checked_slot(slot)
        self.tensors["finished"][slot].fill_(int(Finished.EMPTY))
        self.tensors["lengths"][slot].zero_()
        self.tensors["prompt_lengths"][slot].zero_()

    def checked_slot(self, slot: int) -> int:
        return checked_integer("slot", slot, 0, len(self.tokens) - 1)

    def _token_list(self, name: str, tokens: Tokens) -> list[int]:
        listed = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        if not isinstance(listed, Sequence):
            raise TypeError(f"{name} must be a sequence of token ids, got {type(listed).__name__}")
        what = f"a token of {name}"
        return [checked_integer(what, token, 0, self.vocab_size - 1) for token in listed]

    def _prompt(self, prompt: Tokens) -> Tensor:
        if not isinstance(prompt, Tensor) or prompt.is_cpu:
            prompt = torch.tensor(self._token_list("prompt", prompt), dtype=torch.int32)
        expect("prompt", prompt, (torch.int32, torch.int64), ("tokens",))
        if len(prompt) >= (max_length := self.tokens.shape[1]):
            raise ValueError(
                f"prompt must be shorter than max_length, {max_length}, got {len(prompt)} tokens"
            )
        # So that narrowing makes no bad id a good one.
        return prompt.clamp(-LARGEST_INT - 1, LARGEST_INT) if prompt.dtype == torch.int64 else prompt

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
        if "embedding_bias" not in self.tensors:
            raise ValueError("embedding_bias needs embedding_bias=True in the constructor")
        expect_tensors(embedding_bias=bias)
        expect("embedding_bias", bias, LOGITS, (self.vocab_size,))
        return bias.detach()


def new_table(
    slots: int, device: torch.device | str, dtype: torch.dtype, *shape: int, value: float = 0
) -> Tensor:
    with torch.inference_mode(False):  # or `add` would work in inference mode alone
        return torch.full((slots, *shape), value, dtype=dtype, device=device)


def _write(entry: Tensor, value: Tensor | float) -> None:
    if isinstance(value, Tensor):
        # Pinned memory would be read later, when the caller may have changed it.
        entry.copy_(value, non_blocking=entry.is_cuda and not value.is_pinned())
    else:
        entry.fill_(value)
