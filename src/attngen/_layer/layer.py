"""Rotates, appends and attends."""

from dataclasses import dataclass, fields, replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from attngen._core import gradients, planning
from attngen._core.checks import (
    INDEX,
    expect,
    refuse_given,
    require_tensor,
    require_type,
)
from attngen._core.formats import is_nvfp4
from attngen._core.page_map import as_bytes
from attngen._core.several_launches import later, several_launches
from attngen._families.attention.outputs import Result
from attngen._families.cache.compact_kv import compact_kv
from attngen._layer import block_sparse, heads, latent, shared_kv, storage
from attngen._layer.batch import Batch
from attngen._layer.pool import KVPool
from attngen._layer.settings import Settings
from attngen._layer.stages import AttendOptions, Prepared
from attngen._layer.workspace import Workspace, WorkspaceLayout, lay_out

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Holder = TypeVar("_Holder", "AttentionLayer", Batch, KVPool)
_ATTEND_OPTIONS = frozenset(AttendOptions.__annotations__)


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionLayer(Settings):
    """One layer's attention, from its fused projection to its heads' outputs.

    It holds no state, so `dataclasses.replace(layer, index=1)` gives the next layer of a model.

    Args:
        heads: Query heads.
        head_dim: The size of their queries and keys, any rotary channels included.
        kv_heads: By default `heads`.
        v_dim: By default `head_dim`, less `rope_dim` for latent attention.
        index: Which layer of its pool this is. A pool of several layers needs it.
        dtype: Of the input.
        kv_dtype: The cache's format: `dtype`, float8_e4m3fn, float8_e5m2, int8, or uint8 for NVFP4. Latent
            attention takes `dtype`, float8_e4m3fn, or uint8 for the packed format.
        q_scale: Quantises the prompts' queries with this scale, and computes their attention in FP8.
        cross: The input holds queries alone, and the cache an encoder's keys and values.
        latent_dim: Makes this latent attention, whose cache's scale is `k_scale`.
        rope_dim: Its rotary channels, the last of each head. By default as many as `rope` rotates.
        up_projection: `[heads * (head_dim - rope_dim + v_dim), latent_dim]`, DeepSeek's `kv_b_proj`. Without
            it, queries arrive absorbed and the outputs are latents.
        sparse: Each token attends to the cache slots in the call's `indices`.
        prefix_budget: How many cached tokens the prompts expand at once. By default 8192.
        shared_kv: A token's one row is both its key and its value, as in DeepSeek-V4. The last channels
            rotate, and the outputs are rotated back. It needs `norm_eps`, `rope` and `window`.
        compressor: With `shared_kv`, adds compressed rows to each token's window.
        indexer: Chooses what each token attends: a `RowIndexer` among those rows, or without `shared_kv` a
            `BlockIndexer` among the blocks of keys.

    The other settings are options of `append_kv` and `paged_attention`.
    """

    def new_pool(
        self,
        pages: int,
        page_size: int,
        *,
        layers: int = 1,
        secondary_pages: int = 0,
        compressed_pages: int = 0,
        sequences: int = 0,
        device: torch.device | str | int | None = None,
    ) -> KVPool:
        """An empty pool for layers like this one, with `secondary_pages` more in the host's memory.

        A compressor also needs `compressed_pages`, each of `page_size` rows, and states for `sequences`.
        """
        return storage.new_pool(
            self, pages, page_size, layers, secondary_pages, compressed_pages, sequences, device
        )

    @several_launches
    def __call__(
        self,
        qkv: Tensor,
        batch: Batch,
        pool: KVPool,
        *,
        encoder_kv: Tensor | None = None,
        keep: Tensor | None = None,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
        **options: "Unpack[AttendOptions]",
    ) -> Result:
        """Runs `preprocess`, `attend` and `postprocess`, whose arguments it takes."""
        layer, joined, size_apart = self, self._joined(batch, options), 0
        if planner := None if torch.compiler.is_compiling() else planning.active_planner():
            if joined is not None:  # the same workspace must serve the stages, and a graph
                given = {"keep": keep, "out": out, **options}
                size_apart = planning.workspace_size(
                    self, qkv, replace(batch), pool, sm=planner.sm or None, **given
                )
                joined = _without_memory(planner, joined)
            layer, batch, pool = (_without_memory(planner, x) for x in (self, batch, pool))  # type: ignore[type-var,assignment]
        layer._check_attend(batch, out, options)
        layer._check_keep(batch, keep)
        prepared = layer._preprocess(qkv, joined or batch, pool, encoder_kv, workspace)
        result = layer._attend(prepared, joined or batch, out, workspace, options, qkv, encoder_kv)
        if keep is not None:
            layer.postprocess(batch, pool, keep)
        if planner:
            scratch = max((plan.workspace_bytes for plan in planner.plans), default=0)
            size = lay_out(self._stages.buffers(self, batch), scratch).size
            planner.plans.append(planning.Plan(max(size, size_apart), []))
        return result

    @several_launches
    def preprocess(
        self,
        qkv: Tensor,
        batch: Batch,
        pool: KVPool,
        *,
        encoder_kv: Tensor | None = None,
        workspace: Tensor | None = None,
    ) -> Prepared:
        """Applies any norm and RoPE, quantises and caches the keys and values, and runs any indexer.

        Args:
            qkv: `[batch.tokens, sum(qkv_widths)]`. It is only read.
            batch: The step's sequences.
            pool: The cache.
            encoder_kv: For cross attention, `[encoder tokens, keys and values]` of the prompts, end to end.
            workspace: Contiguous memory of `workspace_layout`'s size. By default torch's allocator lends it.

        Returns:
            The queries of the prompts and of the generating sequences, and this layer's views of the pool.
        """
        require_type("batch", batch, Batch)
        is_padded = batch._may_pad_prompts or batch.q_lens is not None
        prepared = self._preprocess(qkv, batch, pool, encoder_kv, workspace, zeroed=is_padded)
        if tracked := _tracked(qkv, encoder_kv, self.q_norm_weight, self.k_norm_weight):
            first, second = (q if q is None else _forward_only_copy(q, tracked) for q in prepared[:2])
            prepared = prepared._replace(prompt_q=first, generation_q=second)
        return prepared

    @several_launches
    def attend(
        self,
        prepared: Prepared,
        batch: Batch,
        *,
        out: Tensor | None = None,
        workspace: Tensor | None = None,
        **options: "Unpack[AttendOptions]",
    ) -> Result:
        """Gives `[batch.tokens, heads, v_dim]`, or that and the softmax with `return_softmax`.

        Args:
            prepared: The result of `preprocess`.
            batch: The same as there.
            out: Where to write the result.
            workspace: The same as there.
            **options: `return_softmax`, `out_block_scales`, `skip_counts` and `bias`, and for the generating
                sequences `key_blocks` and `key_block_size`, as in `paged_attention`. For a sparse layer,
                `indices`, `counts`, `extra_cache`, `extra_indices` and `extra_counts`, as in `mla.sparse`.
        """
        require_type("prepared", prepared, Prepared)
        self._check_attend(batch, out, options)
        for phase in batch._phases:
            q = prepared.prompt_q if phase.is_prompt else prepared.generation_q
            if q is None or q.shape[:-2] != phase.shape:
                raise ValueError("prepared must come from preprocess with the same batch")
        return self._attend(prepared, batch, out, workspace, options, *prepared[:2])

    @several_launches
    def postprocess(self, batch: Batch, pool: KVPool, keep: Tensor) -> None:
        """Compacts the prompts' caches to the tokens in `keep`, `[prompts, kv_heads | 1, n]`."""
        require_type("batch", batch, Batch)
        self._check_keep(batch, require_tensor("keep", keep))
        compact_kv(storage.caches(self, pool), batch._phases[0].page_table, keep)
        later(lambda: pool._is_compacted.__setitem__(self.index or 0, True))

    def workspace_layout(
        self, qkv: Tensor, batch: Batch, pool: KVPool, *, sm: int | None = None, **options: Any
    ) -> WorkspaceLayout:
        """The `size` of a call's workspace in bytes, and its `slices` by name. Nothing runs."""
        size = planning.workspace_size(self, qkv, batch, pool, sm=sm, **options)
        buffers = self._stages.buffers(self, batch)
        return lay_out(buffers, size - lay_out(buffers).size)

    @property
    def _stages(self) -> ModuleType:
        if self.shared_kv or self.indexer is not None:
            return shared_kv if self.shared_kv else block_sparse
        return heads if self.latent_dim is None else latent

    def _joined(self, batch: Batch, options: AttendOptions) -> Batch | None:
        """The batch as one phase, if this call treats prompts and generation alike and could gain by it."""
        if self._stages is not heads or not isinstance(batch, Batch) or (joined := batch._joined()) is None:
            return None
        of_one_phase = self.q_scale, options.get("key_blocks"), options.get("key_block_size")
        is_alike = all(x is None for x in of_one_phase) and not self.cross
        return joined if is_alike and not self.batch_invariant else None

    def _output(self, batch: Batch) -> tuple[tuple[int, ...], torch.dtype]:
        dtype = self.out_dtype or self.dtype
        return (batch.tokens, self.heads, self._v_dim // 2 if is_nvfp4(dtype) else self._v_dim), dtype

    def _check_attend(self, batch: Batch, out: Tensor | None, options: AttendOptions) -> None:
        require_type("batch", batch, Batch)
        for name in options:
            if name not in _ATTEND_OPTIONS:
                raise TypeError(f"AttentionLayer got an unexpected keyword argument {name!r}")
        if (mode := options.get("return_softmax")) not in (None, "lse", "stats"):
            raise ValueError(f"return_softmax must be 'lse', 'stats' or None, got {mode!r}")
        if out is not None:
            shape, dtype = self._output(batch)
            expect("out", out, (dtype,), shape)
        self._stages.check(self, batch, options)

    def _check_keep(self, batch: Batch, keep: Tensor | None) -> None:
        if keep is not None:
            if not batch.prompts:
                raise ValueError("keep needs prompts")
            refuse_given("excludes keep", ring_size=self.ring_size, shared_kv=self.shared_kv or None)
            refuse_given("excludes keep", indexer=self.indexer)
            expect("keep", keep, INDEX, *((batch.prompts, count, "tokens") for count in (self._kv_heads, 1)))

    def _check_positions(self, batch: Batch, pool: KVPool) -> None:
        if self.rope is None or batch.positions is not None or not pool._is_compacted[self.index or 0]:
            return
        if batch.generating or batch._prefix_bound != 0:
            raise ValueError(
                "the batch needs positions, since keep has evicted tokens from this pool: a length no longer "
                "tells where a sequence has got to"
            )

    def _preprocess(
        self,
        qkv: Tensor,
        batch: Batch,
        pool: KVPool,
        encoder_kv: Tensor | None,
        memory: Tensor | None,
        zeroed: bool = False,
    ) -> Prepared:
        expect("qkv", require_tensor("qkv", qkv), (self.dtype,), (batch.tokens, sum(self.qkv_widths)))
        if not self.cross:
            refuse_given("needs cross", encoder_kv=encoder_kv)
        caches = storage.caches(self, pool)
        self._check_positions(batch, pool)
        space = Workspace(self._stages.buffers(self, batch), memory, qkv.device, zeroed)
        # The pool's first layer does this for all, in every step, so that a graph of the step does too.
        if batch._may_share_prefixes and not self.index and (pool.layers > 1 or self._may_share_prefixes):
            batch._find_shared_prefixes(pool.data.shape[-2])
        with torch.no_grad():
            prepared: Prepared = self._stages.preprocess(self, qkv, batch, caches, space, encoder_kv)
        return prepared

    def _attend(
        self,
        prepared: Prepared,
        batch: Batch,
        out: Tensor | None,
        memory: Tensor | None,
        options: AttendOptions,
        *inputs: Tensor | None,
    ) -> Result:
        device = prepared.k_cache.device
        if out is None:
            shape, dtype = self._output(batch)
            out = torch.empty(shape, dtype=dtype, device=device)
            if batch._may_pad_prompts:
                as_bytes(out)[: batch.prompt_tokens].zero_()
        space = Workspace(self._stages.buffers(self, batch), memory, device)
        tracked = _tracked(*inputs, *self._weights, options.get("bias"))
        with torch.no_grad():
            results = [
                self._stages.attend(self, prepared, batch, phase, phase.of(out), space, options)
                for phase in batch._phases
            ]
        if not (mode := options.get("return_softmax")):
            return _forward_only(out, tracked)
        row = (self.heads, 2) if mode == "stats" else (self.heads,)
        parts = [softmax.view(-1, *row) for _, softmax in results]
        if len(parts) == 1 and not tracked:
            return out, parts[0]
        softmax = torch.empty(
            batch.tokens, *row, dtype=parts[0].dtype if parts else torch.float32, device=device
        )
        for phase, part in zip(batch._phases, parts, strict=True):
            _copy_later(softmax[phase.rows], part)
        return _forward_only(out, tracked), _forward_only(softmax, tracked)


def _tracked(*tensors: Tensor | None) -> list[Tensor]:
    return [x for x in tensors if x is not None and x.requires_grad] if torch.is_grad_enabled() else []


def _forward_only(result: Tensor, tracked: list[Tensor]) -> Tensor:
    if tracked:
        later(lambda: gradients.forbid_backward(result, tracked))
    return result


def _forward_only_copy(source: Tensor, tracked: list[Tensor]) -> Tensor:
    copy = torch.empty_like(source)
    _copy_later(copy, source.detach())
    return _forward_only(copy, tracked)


def _copy_later(target: Tensor, source: Tensor) -> None:
    later(lambda: target.copy_(source))


def _without_memory(planner: planning.Planner, holder: _Holder) -> _Holder:
    if not isinstance(holder, (AttentionLayer, Batch, KVPool)):
        return holder  # The call is about to be refused.
    given = {field.name: getattr(holder, field.name) for field in fields(holder) if field.init}
    if isinstance(holder, Batch):
        given["max_prefix_tokens"] = holder._prefix_bound
    if isinstance(holder, KVPool) and holder.compressed is not None:
        given["compressed"] = _without_memory(planner, holder.compressed)
    twin = replace(holder, **{name: planner.without_memory(value) for name, value in given.items()})
    if isinstance(holder, KVPool) and isinstance(twin, KVPool):
        twin._is_compacted[:] = holder._is_compacted
    if isinstance(twin, Batch) and twin._may_share_prefixes:  # as the pool's first layer will find them
        twin._groups[0] = twin.kv_lens.new_empty(len(twin._phases[-1].kv_lens), 2)
    return twin
