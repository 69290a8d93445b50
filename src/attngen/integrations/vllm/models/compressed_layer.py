"""What the attention of DeepSeek-V4 and V4.1 do alike, for prompts, decodes and drafts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context

import attngen
from attngen._families.mla.reference.v4_rows import MIXED_BYTES
from attngen._layer.compression import index_queries
from attngen.integrations._serving.candidates import Candidates
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import PACKED_CACHE
from attngen.integrations.vllm.models.pages import Pages
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Workspace

_CACHE_FORMATS = ("auto", "bfloat16", "fp8", "fp8_e4m3", PACKED_CACHE)


class Projected(NamedTuple):
    """Each has a row for each token."""

    q: Tensor
    kv: Tensor
    positions: Tensor
    out: Tensor
    pooled: Tensor | None = None  # values and gates
    index_pooled: Tensor | None = None
    index_q: Tensor | None = None
    index_weights: Tensor | None = None


class Caches(NamedTuple):
    """A step's view of vLLM's modules that hold a cache."""

    steps: Mapping[str, Any]
    blanks: Mapping[Any, Tensor] | None = None  # which stand in for them in a rehearsal

    def memory(self, module: Any) -> Tensor:
        cache: Tensor = module.kv_cache.unsqueeze(2) if self.blanks is None else self.blanks[module]
        return cache

    def step(self, module: Any) -> Any:
        return self.steps[module.prefix]


class Form(NamedTuple):
    """Of a cache, for a rehearsal."""

    block_size: int
    rows: int  # in a block
    width: int
    dtype: torch.dtype


def unserved_formats(config: Any) -> dict[str, object]:
    cache, keys = config.cache_config.cache_dtype, config.attention_config.resolve_indexer_kv_dtype("fp8")
    return {
        f"--kv-cache-dtype {cache}": cache not in _CACHE_FORMATS,
        f"indexer_kv_dtype={keys}": keys != "fp8",
    }


class CompressedLayer:
    """Goes before vLLM's module. Its output projection remains, which rotates the heads back."""

    block_size: int  # of the compressed rows, in tokens
    picks = 0  # how many compressed rows a token attends, unless it is all of them
    _layout: Mapping[str, Any] = {}  # of packed rows, where their size does not tell it
    _candidates: Candidates | None = None

    if TYPE_CHECKING:  # vLLM's module has all other attributes

        def __getattr__(self, name: str) -> Any: ...

    def __init__(self, vllm_config: Any, *args: Any, **options: Any) -> None:
        self._config = vllm_config
        super().__init__(vllm_config, *args, **options)  # type: ignore[call-arg]
        self._workspace, self._is_invariant = Workspace(), bool(envs.VLLM_BATCH_INVARIANT)
        self._shares_blocks = False

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _uses_fp8_ds_mla_layout(self) -> bool:
        return bool(self._config.cache_config.cache_dtype != "bfloat16")

    @property
    def _rows(self) -> Any:
        """The module that holds the layer's compressed rows, if it attends any."""
        raise NotImplementedError

    def _compress(self, new: Projected, caches: Caches) -> None:
        """Writes the layer's own compressed rows and index keys, if it has any."""
        raise NotImplementedError

    def _blank_pooled(self, tokens: int, forms: dict[Any, Form]) -> list[Tensor]:
        """The compressors' inputs for a rehearsal. It adds their states to `forms`."""
        raise NotImplementedError

    @property
    def _rope(self) -> Any:
        return self.rotary_emb.cos_sin_cache.chunk(2, -1)

    @property
    def _row_bytes(self) -> int:
        return MIXED_BYTES

    def _with_index_queries(self, new: Projected, low_q: Any, weights: Tensor | None) -> Projected:
        if (indexer := self.indexer) is None:
            return new
        heads = indexer._wq_b_proj(low_q).view(len(new.q), indexer.n_head, indexer.head_dim)
        q, scales = index_queries(heads, self._rope, new.positions)
        assert weights is not None
        # The model also scales the weights by positive constants, which change no choice.
        return new._replace(index_q=q, index_weights=scales.mul_(weights))

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _serve(self, *tensors: Any) -> None:
        if not self._workspace.size:
            self._plan()
        new, steps = Projected(*tensors), get_forward_context().attn_metadata
        if not isinstance(steps, dict):  # the run that measures memory
            new.out.zero_()
            return
        if (tokens := steps[self.swa_cache_layer.prefix].num_actual_tokens) != len(new.q):
            leading: list[Any] = [x if x is None else x[:tokens] for x in tensors]
            new = Projected(*leading)
        caches, slots = Caches(steps), self.topk_indices_buffer[:tokens] if self.picks else None
        self._append(new, caches)
        if self.indexer is not None and slots is not None:
            self._choose(new, caches, slots)
        self._attend(new, caches, slots)

    def _append(self, new: Projected, caches: Caches) -> None:
        window, plain = self.swa_cache_layer, self.nope_head_dim
        attngen.mla.append(
            new.kv[:, :plain],
            new.kv[:, plain:],
            caches.memory(window),
            slot_mapping=caches.step(window).slot_mapping[: len(new.q)],
            q_pe=new.q[..., plain:],
            rope=self._rope,
            rope_interleaved=True,
            positions=new.positions,
            **self._layout,
        )
        self._compress(new, caches)

    def _choose(self, new: Projected, caches: Caches, slots: Tensor) -> None:
        keys, step = self.indexer.k_cache, caches.step(self.indexer.k_cache)
        if not self._shares_blocks:  # the first step, which shows that, is of the warm-up
            if step.block_table.data_ptr() != caches.step(self._rows).block_table.data_ptr():
                raise ValueError("attngen needs DeepSeek-V4's index keys in the same group as their rows")
            self._shares_blocks = True
        keys.attngen_indexer.choose(
            step, keys.kv_cache, new.index_q, None, new.index_weights, slots, self._candidates
        )

    def _attend(self, new: Projected, caches: Caches, slots: Tensor | None) -> None:
        window = caches.step(self.swa_cache_layer)
        rows: dict[str, Any] = {}
        if self._rows is not None:
            pages, rows = caches.step(self._rows), {"extra_cache": caches.memory(self._rows)}
            if slots is None:
                rows |= {"extra_indices": _ranges_of(pages)}
            else:
                rows |= {"extra_indices": slots, "extra_counts": pages.picks, "holes_are_nan": True}
        self._workspace.run(
            attngen.mla.sparse,
            new.q,
            caches.memory(self.swa_cache_layer),
            _ranges_of(window),
            scale=self.scale,
            rope_dim=0,
            sinks=self.attn_sink.data,
            sequences=window.sequences,
            batch_invariant=self._is_invariant,
            out=new.out,
            **rows,
            **self._layout,
        )

    def _plan(self) -> None:
        """Plans the layer's calls, and reserves their scratch memory."""
        limits, parts = (
            Limits.of(self._config, self.block_size),
            (self.compressor is None, self.indexer is None),
        )
        form = (
            type(self).__module__,
            self.n_local_heads,
            self.compress_ratio,
            parts,
            self.kv_cache_dtype,
            self._is_invariant,
        )
        self._workspace.reserve(
            plan(f"layer {self.prefix}", form, limits, lambda step: self._rehearse(limits, step))
        )
        if self.indexer is not None:
            self.indexer.k_cache.attngen_indexer.reserve(limits.keys)

    def _rehearse(self, limits: Limits, step: Step) -> None:
        """Makes the layer's calls on tensors without memory. The indexer's builder plans its own."""
        tokens, dtype, window = step.tokens, self._config.model_config.dtype, self.swa_cache_layer
        row = self._row_bytes if self.kv_cache_dtype == PACKED_CACHE else self.head_dim
        forms = {window: Form(window.block_size, window.block_size, row, self.kv_cache_torch_dtype)}
        q, out = (blank(tokens, self.n_local_heads, self.head_dim, dtype=dtype) for _ in range(2))
        kv = blank(tokens, self.head_dim, dtype=dtype)
        new = Projected(q, kv, step.slot_mapping, out, *self._blank_pooled(tokens, forms))
        attngen.linear.gated_norm(q, eps=self.eps, out=q)
        if self._rows is not None:
            rows = self.block_size // self.compress_ratio
            forms[self._rows] = Form(self.block_size, rows, row, self.kv_cache_torch_dtype)
        if (indexer := self.indexer) is not None:
            forms[indexer.k_cache] = Form(self.block_size, rows, indexer.k_cache.head_dim, torch.uint8)
            heads = blank(tokens, indexer.n_head, indexer.head_dim, dtype=dtype)
            index_queries(heads, self._rope, new.positions)
        steps, blanks, by_token = {}, {}, blank(tokens)
        for cache, form in forms.items():
            own = step._replace(block_table=blank(len(step.seq_lens), -(-limits.keys // form.block_size)))
            longest = (
                self.window_size if cache is window else max(limits.keys * form.rows // form.block_size, 1)
            )
            steps[cache.prefix] = Pages(
                *own, limits.keys, True, by_token, blank(tokens, 2), longest, by_token, by_token
            )
            blanks[cache] = blank(limits.blocks, form.rows, 1, form.width, dtype=form.dtype)
        self._append(new, Caches(steps, blanks))
        self._attend(new, Caches(steps, blanks), blank(tokens, self.picks) if self.picks else None)


def _ranges_of(pages: Pages) -> attngen.mla.Ranges:
    assert pages.bounds is not None
    return attngen.mla.Ranges(pages.block_table, pages.bounds, pages.longest)
