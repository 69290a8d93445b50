"""What the layers of a model share in one step."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import ANY_INDEX, INDEX, expect, refuse_fields, require_count, require_tensor
from attngen._core.operation import is_capturing
from attngen._families.attention.mask import Mask
from attngen._families.attention.shared_prefixes import find_shared_prefixes
from attngen._layer import sharing
from attngen._layer.tokens import Tokens

_OF_ONE_PHASE = ("q_lens", "cache_indirection", "key_ranges", "mask")
# What a layer refuses if it takes each sequence's new tokens for its last, in order.
IN_ORDER_ONLY = (*_OF_ONE_PHASE, "positions", "slot_mapping", "tree_mask")


class Phase(NamedTuple):
    """The prompts of a batch, or its generating sequences, as keywords of the operations."""

    is_prompt: bool
    sequences: slice
    rows: slice
    is_alone: bool  # in its batch
    shape: tuple[int, ...]  # of its tokens: ragged for prompts, else [sequences, tokens]
    page_table: Tensor
    kv_lens: Tensor
    positions: Tensor | None
    placement: dict[str, Any]  # for an append
    reading: dict[str, Any]  # for attention

    def of(self, tokens: Tensor) -> Tensor:
        """Its rows of a tensor that has one for each token of the batch."""
        rows = tokens if self.is_alone else tokens[self.rows]  # a view takes microseconds
        return rows if self.is_prompt else torch.unflatten(rows, 0, self.shape)

    def tokens(self) -> Tokens:
        if self.is_prompt:
            return Tokens.ragged(self.reading["cu_seqlens_q"], self.kv_lens, self.shape[0])
        return Tokens.batched(self.kv_lens, self.shape[1])


class HostLengths(NamedTuple):
    """What `from_lengths` saw, which holds until the tensor of its lengths and offsets is written."""

    values: Tensor
    version: int
    prefix_tokens: int
    prompt_tokens: int
    all_offsets: Tensor | None = None  # of a mixed step without padding, for all its sequences


@dataclass(frozen=True, eq=False)
class Batch:
    """One step's sequences: first the prompts, of any lengths, then those that generate.

    It keeps views of its tensors, so a CUDA graph follows new values in them. Indices are int32.

    Args:
        page_table: `[batch, pages]`, pages of a `KVPool`.
        kv_lens: `[batch]`. Each sequence's length, the new tokens included. A length of 0 pads the batch.
        cu_seqlens_q: `[prompts + 1]` offsets of the tokens of the prompts, or of their chunks.
        prompt_tokens: The rows that those take. Rows past the last offset are padding.
        max_seqlen_q: An upper bound on the prompts' new tokens, which guides the choice of kernels.
        max_prefix_tokens: For latent attention or a `RowIndexer`, an upper bound on the sum of the prompts'
            cached tokens.
        generation_tokens: The rows of each sequence that generates.
        q_lens: `[generating]`. How many of those are real.
        positions: `[tokens]`, or `[3, tokens]` for M-RoPE. RoPE positions in place of the tokens' numbers.
        slot_mapping: `[tokens]`. Where to cache each token, in place of its sequence's end. -1 skips it.
        tree_mask: `[tokens, words]`, for all tokens or for the generating sequences' alone.
        cache_indirection: `[requests, beams, slots]`, for the generating sequences.
        key_ranges: `[prompt_tokens, 2]`. One more range of keys that each token of a prompt sees.
        mask: A `Mask` for the prompts.
        schedule: For latent attention, `mla.schedule` of the generating sequences' lengths.
        distinct_pages: No two sequences share a page, so the layers need not look for shared prefixes.
        compressed_page_table: For a layer with a compressor, `[batch, pages]`: pages of `pool.compressed`.
        state_slots: Likewise `[batch]`: each sequence's place in `pool.states`.
    """

    page_table: Tensor
    kv_lens: Tensor
    _: KW_ONLY
    cu_seqlens_q: Tensor | None = None
    prompt_tokens: int = 0
    max_seqlen_q: int | None = None
    max_prefix_tokens: int | None = None
    generation_tokens: int = 1
    q_lens: Tensor | None = None
    positions: Tensor | None = None
    slot_mapping: Tensor | None = None
    tree_mask: Tensor | None = None
    cache_indirection: Tensor | None = None
    key_ranges: Tensor | None = None
    mask: Mask | None = None
    schedule: Tensor | None = None
    distinct_pages: bool = False
    compressed_page_table: Tensor | None = None
    state_slots: Tensor | None = None
    _phases: tuple[Phase, ...] = field(init=False, repr=False)
    _host_lengths: HostLengths | None = field(init=False, repr=False, default=None)
    # The last phase's shared prefixes, for eager and for compiled layers. Eager steps reuse the tensor, which
    # a CUDA graph may read. Compiled ones make their own: torch captures no graph that writes its input.
    _groups: list[Tensor | None] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._check()
        phases = []
        if self.prompts:
            phases.append(self._prompt_phase())
        if self.generating:
            phases.append(self._generation_phase())
        object.__setattr__(self, "_phases", tuple(phases))
        object.__setattr__(self, "_groups", [None, None])

    @classmethod
    def from_lengths(
        cls, page_table: Tensor, kv_lens: Sequence[int], prompt_lens: Sequence[int] = (), **options: Any
    ) -> "Batch":
        """Takes lengths on the host. `prompt_lens` are the new tokens of the leading sequences."""
        device = require_tensor("page_table", page_table).device
        for name, lengths in (("kv_lens", kv_lens), ("prompt_lens", prompt_lens)):
            for length in lengths:
                require_count(f"each of {name}", length, 0)
        if len(prompt_lens) > len(kv_lens):
            raise ValueError(f"prompt_lens has {len(prompt_lens)} entries, but kv_lens only {len(kv_lens)}")
        require_count("generation_tokens", drafts := options.get("generation_tokens", 1))
        generating = kv_lens[len(prompt_lens) :]
        is_mixed = bool(prompt_lens and generating) and min(generating) >= drafts
        counts = [*prompt_lens, *[drafts] * len(generating)] if is_mixed else prompt_lens
        with torch.inference_mode(False):  # in which a tensor has no version
            values = torch.tensor([*kv_lens, 0, *accumulate(counts)], dtype=torch.int32, device=device)
            lengths_of_keys, all_offsets = values[: len(kv_lens)], values[len(kv_lens) :]
            offsets = all_offsets[: len(prompt_lens) + 1] if is_mixed else all_offsets
        if not prompt_lens:
            return cls(page_table, lengths_of_keys, **options)
        total, longest = sum(prompt_lens), max(*prompt_lens, 1)
        options = {"cu_seqlens_q": offsets, "prompt_tokens": total, "max_seqlen_q": longest, **options}
        batch = cls(page_table, lengths_of_keys, **options)
        if batch.cu_seqlens_q is offsets and not torch.compiler.is_compiling():
            cached = sum(max(length - new, 0) for length, new in zip(kv_lens, prompt_lens, strict=False))
            known = HostLengths(values, values._version, cached, total, all_offsets if is_mixed else None)
            object.__setattr__(batch, "_host_lengths", known)
        return batch

    @property
    def prompts(self) -> int:
        return 0 if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def generating(self) -> int:
        return self.kv_lens.shape[0] - self.prompts

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.generating * self.generation_tokens

    @property
    def _prefix_bound(self) -> int | None:
        if self.max_prefix_tokens is None and (known := self._known_lengths()):
            return known.prefix_tokens
        return self.max_prefix_tokens

    @property
    def _may_pad_prompts(self) -> bool:
        """Whether some of the prompts' rows may belong to none of them."""
        if not self.prompts:
            return False
        known = self._known_lengths()
        return known is None or known.prompt_tokens != self.prompt_tokens

    @property
    def _may_share_prefixes(self) -> bool:
        if self.distinct_pages or self.cache_indirection is not None:
            return False
        return sharing.may_pay(self.generating, self.generating)

    def _joined(self) -> "Batch | None":
        """A mixed step as one phase, if the host knows its offsets and no field is for one phase alone."""
        if torch.compiler.is_compiling() or (seen := self._host_lengths) is None or seen.all_offsets is None:
            return None
        return None if self._may_pad_prompts else self._as_prompts

    @cached_property
    def _as_prompts(self) -> "Batch | None":
        has_own_fields = self.tree_mask is not None and len(self.tree_mask) != self.tokens
        if has_own_fields or any(getattr(self, name) is not None for name in _OF_ONE_PHASE):
            return None
        assert self._host_lengths is not None
        return _Joined(
            self.page_table,
            self.kv_lens,
            cu_seqlens_q=self._host_lengths.all_offsets,
            prompt_tokens=self.tokens,
            max_seqlen_q=max(self.max_seqlen_q or self.prompt_tokens, self.generation_tokens),
            positions=self.positions,
            slot_mapping=self.slot_mapping,
            tree_mask=self.tree_mask,
            distinct_pages=self.distinct_pages,
            decodes=self.generating,
        )

    @property
    def _shared_prefixes(self) -> Tensor | None:
        """Those of an earlier step would only cost time."""
        return self._groups[1 if torch.compiler.is_compiling() else 0]

    def _find_shared_prefixes(self, page_size: int) -> None:
        phase, is_compiling = self._phases[-1], torch.compiler.is_compiling()
        if not sharing.has_kernel(phase.kv_lens.device):
            return
        out = None if is_compiling else self._groups[0]
        if out is None and not is_compiling:
            with torch.inference_mode(False):  # or it could be written only in that mode
                out = phase.kv_lens.new_empty(len(phase.kv_lens), 2)
        found = find_shared_prefixes(phase.page_table, phase.kv_lens, page_size=page_size, out=out)
        self._groups[1 if is_compiling else 0] = found

    def _known_lengths(self) -> HostLengths | None:
        """None in a graph too, whose replays may have other lengths."""
        if torch.compiler.is_compiling() or (known := self._host_lengths) is None:
            return None
        values = known.values
        is_stale = values._version != known.version or (values.is_cuda and is_capturing(values.device))
        return None if is_stale else known

    def _check(self) -> None:
        expect("kv_lens", require_tensor("kv_lens", self.kv_lens), INDEX, ("batch",))
        batch = self.kv_lens.shape[0]
        expect("page_table", require_tensor("page_table", self.page_table), INDEX, (batch, "pages"))
        expect("compressed_page_table", self.compressed_page_table, INDEX, (batch, "pages"))
        expect("state_slots", self.state_slots, INDEX, (batch,))
        expect("cu_seqlens_q", self.cu_seqlens_q, INDEX, ("prompts + 1",))
        if not 0 <= self.prompts <= batch:
            raise ValueError(f"cu_seqlens_q must have 1 to {batch + 1} offsets, got {self.prompts + 1}")
        require_count("generation_tokens", self.generation_tokens)
        require_count("prompt_tokens", self.prompt_tokens, 0)
        for name in ("max_seqlen_q", "max_prefix_tokens"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), 0)
        if bool(self.prompts) != bool(self.prompt_tokens):
            raise ValueError(
                f"prompt_tokens is {self.prompt_tokens}, but cu_seqlens_q has {self.prompts} prompts: "
                "give both or neither"
            )
        if not self.prompts:
            refuse_fields("needs prompts", self, "key_ranges", "mask")
        if not self.generating:
            refuse_fields("needs sequences that generate", self, "q_lens", "cache_indirection", "schedule")
        tokens, drafts = self.tokens, self.tokens - self.prompt_tokens
        expect("q_lens", self.q_lens, INDEX, (self.generating,))
        expect("positions", self.positions, ANY_INDEX, (tokens,), (3, tokens))
        expect("slot_mapping", self.slot_mapping, ANY_INDEX, (tokens,))
        expect("tree_mask", self.tree_mask, INDEX, (tokens, "words"), (drafts or tokens, "words"))
        expect("key_ranges", self.key_ranges, INDEX, (self.prompt_tokens, 2))

    def _prompt_phase(self) -> Phase:
        rows = slice(0, self.prompt_tokens)
        is_tree = self.tree_mask is not None and self.tree_mask.shape[0] == self.tokens
        reading = {
            "max_seqlen_q": self.max_seqlen_q,
            "key_ranges": self.key_ranges,
            "mask": self.mask,
            "tree_mask": self.tree_mask[rows] if is_tree and self.tree_mask is not None else None,
        }
        lengths = {"cu_seqlens_q": self.cu_seqlens_q}
        return self._phase(True, slice(0, self.prompts), rows, (self.prompt_tokens,), lengths, reading)

    def _generation_phase(self) -> Phase:
        rows, shape = slice(self.prompt_tokens, self.tokens), (self.generating, self.generation_tokens)
        reading = {"cache_indirection": self.cache_indirection}
        if self.tree_mask is not None:
            reading["tree_mask"] = torch.unflatten(self.tree_mask[rows.start - rows.stop :], 0, shape)
        return self._phase(False, slice(self.prompts, None), rows, shape, {"q_lens": self.q_lens}, reading)

    def _phase(
        self,
        is_prompt: bool,
        sequences: slice,
        rows: slice,
        shape: tuple[int, ...],
        lengths: dict[str, Any],
        reading: dict[str, Any],
    ) -> Phase:
        def its(values: Tensor | None) -> Tensor | None:
            return None if values is None else torch.unflatten(values[..., rows], -1, shape)

        page_table, kv_lens = self.page_table[sequences], self.kv_lens[sequences]
        placement = {"page_table": page_table, "kv_lens": kv_lens}
        if (slots := its(self.slot_mapping)) is not None:
            placement = {"slot_mapping": slots}
        placement, reading = (
            {name: value for name, value in (keywords | lengths).items() if value is not None}
            for keywords in (placement, reading)
        )
        is_alone, positions = not (self.prompts and self.generating), its(self.positions)
        return Phase(
            is_prompt, sequences, rows, is_alone, shape, page_table, kv_lens, positions, placement, reading
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class _Joined(Batch):
    """A mixed step whose sequences all count as prompts, so that one call runs both kinds side by side."""

    decodes: int

    @property
    def _may_pad_prompts(self) -> bool:
        return False

    @property
    def _may_share_prefixes(self) -> bool:
        return not self.distinct_pages and sharing.may_pay(self.decodes, self.prompts)
