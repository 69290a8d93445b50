"""DeepSeek-V4. Its attention modules call SGLang's own kernels, so their `forward` is replaced."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_v4 import MQALayer
from sglang.srt.runtime_context import get_spec
from torch import Tensor

import attngen
from attngen._families.indexer.reference.formats import Format
from attngen._layer.compression import (
    Compressor,
    PackedRows,
    Paged,
    Tables,
    choose_rows,
    compress,
    index_queries,
)
from attngen._layer.tokens import Tokens
from attngen.integrations._serving.candidates import Candidates
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.planning import blank
from attngen.integrations.sglang import layers
from attngen.integrations.sglang.kind import AttentionKind, LayerCall, Result
from attngen.integrations.sglang.models.deepseek_v4_pools import (
    OVERLAPPING_RATIO,
    Caches,
    PageEnds,
    Pools,
    keep_page_ends,
)
from attngen.integrations.sglang.steps import Step

require_parameters(MQALayer.forward, "x positions forward_batch x_quant defer_all_reduce")
require_parameters(MQALayer._project_wo_a, "o positions forward_batch inv_rope wo_a_quant_freqs")
require_parameters(MQALayer._project_wo_b, "o defer_all_reduce")


class Projected(NamedTuple):
    """Each has a row for each token."""

    q: Tensor
    kv: Tensor
    index_q: Tensor | None
    index_weights: Tensor | None
    pooled: Tensor | None = None  # values and gates
    index_pooled: Tensor | None = None


class Rows(NamedTuple):
    """A step's compressed rows of one ratio."""

    state_table: Tensor
    visible: Any  # to each token, as the indexer or attention takes them
    picks: Tensor | None = None  # how many of them the indexer chooses
    slots: Tensor | None = None  # of the row that each token completes


class _Shared(NamedTuple):
    """What the layers of a step share."""

    sequences: Tensor | None
    positions: Tensor
    window: attngen.mla.Ranges
    rows: dict[int, Rows]  # by ratio
    page_ends: PageEnds | None = None


class CompressedAttention(AttentionKind):
    index_format: Format = "fp8"

    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        self._pools, self._drafts = Pools(runner), get_spec().speculative_num_draft_tokens or 0
        self._window: int = runner.model_config.window_size
        self._picks: int = runner.model_config.hf_config.index_topk
        self._longest: int = runner.req_to_token_pool.req_to_token.shape[1]
        self._modules: dict[Any, MQALayer] = {}
        for name, layer, module in layers.layers_of(runner.model):
            layers.require_values(name, layer, layers.PLAIN_LAYER)
            layers.require_values(name, module, {"__class__": MQALayer})
            self._modules[layer], module.forward = module, functools.partial(_forward, self, module)
            self._take_over(name, module)
        self._ratios = {module.compress_ratio for module in self._modules.values()} - {0}

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        for module in {_form_of(module): module for module in self._modules.values()}.values():
            for step in steps:
                requests, each = len(step.kv_lens), step.max_seqlen_q
                step = step._replace(window_page_table=step.page_table)
                is_prompt = each > max(self._drafts, 1)
                step = self._with_shared(
                    step, blank(requests), [each] * requests if is_prompt else None, requests * each
                )
                new = self._blank_projections(module, requests * each)
                # As arguments, the caches lose their memory. A call that began with a real one would run.
                call = module, new, self._caches(module), step, torch.empty_like(new.q)
                self.workspace.plan(f"layer {module.layer_id}", self._serve, *call)

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if not batch.forward_mode.is_extend_without_speculative():
            return self._with_shared(
                step, batch.req_pool_indices, None, len(step.kv_lens) * step.max_seqlen_q
            )
        lengths = [
            old + new
            for old, new in zip(batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu, strict=True)
        ]
        step = self._with_shared(step, batch.req_pool_indices, lengths, sum(batch.extend_seq_lens_cpu))
        ends = self._pools.page_ends(step, batch) if OVERLAPPING_RATIO in self._ratios else None
        return step._replace(of_model=step.of_model._replace(page_ends=ends))

    def run(self, step: Step, call: LayerCall) -> Result:
        (new,) = call.take("projected")
        module, out, rows = self._modules[call.layer], torch.empty_like(call.q), len(step.of_model.positions)
        if rows < len(out):  # the others are padding
            new = new._make(x if x is None else x[:rows] for x in new)
            out[rows:] = 0
        self._serve(module, new, self._caches(module), step, out[:rows])
        return out

    def _with_shared(self, step: Step, requests: Tensor, prompt_lens: list[int] | None, count: int) -> Step:
        """Without `prompt_lens`, all requests have equally many tokens."""
        assert step.window_page_table is not None
        tokens = Tokens.ragged(step.cu_seqlens_q, step.kv_lens, count)
        rows = {ratio: self._rows_of(ratio, step, tokens, requests, prompt_lens) for ratio in self._ratios}
        window = attngen.mla.Ranges(step.window_page_table, tokens.windows(self._window), self._window)
        return step._replace(of_model=_Shared(tokens.sequences, tokens.positions(), window, rows))

    def _rows_of(
        self, ratio: int, step: Step, tokens: Tokens, requests: Tensor, prompt_lens: list[int] | None
    ) -> Rows:
        longest = (self._longest if prompt_lens is None else max(prompt_lens)) // ratio
        table = self._pools.rings_by_page(step) if ratio == OVERLAPPING_RATIO else requests.int()[:, None]
        if not self._is_chosen(ratio):
            return Rows(
                table, attngen.mla.Ranges(step.page_table, tokens.complete_groups(ratio), max(longest, 1))
            )
        counts = tokens.lengths // ratio
        visible: Tensor | PackedRows
        if prompt_lens is None:
            visible = counts.view(len(step.kv_lens), -1)
        else:
            visible = PackedRows.of(
                tokens, step.cu_seqlens_q, step.kv_lens, ratio, sum(prompt_lens) // ratio, longest
            )
        return Rows(table, visible, counts.clamp(max=self._picks))

    def _serve(self, module: MQALayer, new: Projected, caches: Caches, step: Step, out: Tensor) -> None:
        plain = module.qk_nope_head_dim
        if module.q_head_norm:
            attngen.linear.gated_norm(new.q, eps=module.eps, out=new.q)
        attngen.linear.gated_norm(new.kv, None, module.kv_norm.weight.data, eps=module.eps, out=new.kv)
        attngen.mla.append(
            new.kv[:, :plain],
            new.kv[:, plain:],
            caches.window,
            step.window_page_table,
            step.kv_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            q_pe=new.q[..., plain:],
            rope=self._rope_of(module),
            rope_interleaved=True,
        )
        self._compress(module, new, caches, step)
        self._attend(module, new, caches, step, out)

    def _attend(self, module: MQALayer, new: Projected, caches: Caches, step: Step, out: Tensor) -> None:
        shared, extra = step.of_model, {}
        if (rows := shared.rows.get(module.compress_ratio)) is not None:
            extra = {"extra_cache": caches.rows[0], "extra_indices": rows.visible}
        if rows is not None and rows.picks is not None:
            slots = self._shared_indices("chosen rows", new.q, self._picks)
            if module.indexer is not None:
                self._choose(module, new, Paged(caches.rows[1], step.page_table), shared, slots)
            extra |= {"extra_indices": slots, "extra_counts": rows.picks, "holes_are_nan": True}
        first_head = module.attn_tp_rank * module.n_local_heads
        self._runner_for(new.q)(
            attngen.mla.sparse,
            new.q,
            caches.window,
            shared.window,
            scale=module.softmax_scale,
            rope_dim=0,
            sinks=module.attn_sink.data[first_head : first_head + module.n_local_heads],
            sequences=shared.sequences,
            inverse_rope=self._rope_of(module),
            positions=shared.positions,
            batch_invariant=self._is_deterministic,
            out=out,
            **extra,
        )

    def _choose(self, module: MQALayer, new: Projected, keys: Paged, shared: _Shared, slots: Tensor) -> None:
        assert new.index_q is not None and new.index_weights is not None
        visible = shared.rows[module.compress_ratio].visible
        q, scales = index_queries(new.index_q, self._rope_of(module), shared.positions, self.index_format)
        leading = visible.shape if isinstance(visible, Tensor) else (len(q),)
        queries = q.view(*leading, *q.shape[1:]), scales.view(*leading, -1)
        chooser = self._candidates(module.indexer, new.q) or attngen.indexer
        # The model also scales the weights by positive constants, which change no choice.
        self._runner_for(new.q)(
            choose_rows, queries, new.index_weights.float(), keys, visible, chooser, k=self._picks, out=slots
        )

    def _runner_for(self, q: Tensor) -> Any:
        return _directly if q.is_meta else self.workspace.run

    def _shared_indices(self, name: str, like: Tensor, width: int) -> Tensor:
        """A row for each token, which later layers of the step find as this one left it."""
        return blank(len(like), width) if like.is_meta else self.buffers.take(name, len(like), width)

    def _rope_of(self, module: MQALayer) -> Tables:
        return _tables(module.freqs_cis, self._longest)

    def _blank_projections(self, module: MQALayer, tokens: int) -> Projected:
        new = functools.partial(blank, tokens, dtype=self._runner.dtype)
        index: tuple[Any, Any] = None, None
        if (indexer := module.indexer) is not None:
            width = self._runner.model_config.hf_config.index_head_dim
            index = new(indexer.n_heads, width), new(indexer.n_heads)
        q, kv = new(module.n_local_heads, module.head_dim), new(module.head_dim)
        return Projected(q, kv, *index, *self._blank_pooled(module, tokens))

    # DeepSeek-V4.1 differs in the rest.

    def _take_over(self, name: str, module: MQALayer) -> None:
        layers.require_values(name, module.indexer, {"use_fp4_indexer": False})
        for compressor in _compressors(module):
            _keep_bias_as_in_checkpoint(compressor)

    def _is_chosen(self, ratio: int) -> bool:
        return ratio == OVERLAPPING_RATIO

    def _caches(self, module: MQALayer) -> Caches:
        return self._pools.caches(module.layer_id, _compressors(module))

    def project_pooled(self, module: MQALayer, x: Tensor, batch: ForwardBatch) -> list[Tensor]:
        return [compressor.compute_kv_score(x, batch) for compressor in _compressors(module)]

    def _blank_pooled(self, module: MQALayer, tokens: int) -> list[Tensor]:
        return [blank(tokens, 2 * x.coff * x.head_dim, dtype=torch.float32) for x in _compressors(module)]

    def _compress(self, module: MQALayer, new: Projected, caches: Caches, step: Step) -> None:
        parts = _compressors(module), (new.pooled, new.index_pooled), caches.rows, caches.states
        for compressor, projected, rows, state in zip(*parts, strict=False):
            assert projected is not None
            bias, ratio = compressor.ape.data, compressor.ratio
            compress(
                Compressor(ratio, compressor.overlap, bias, compressor.norm.weight.data, self._drafts),
                projected,
                Paged(rows, step.page_table),
                Paged(state, step.of_model.rows[ratio].state_table),
                step.kv_lens,
                self._rope_of(module),
                cu_seqlens_q=step.cu_seqlens_q,
                norm_eps=module.eps,
                power_of_two=compressor.is_in_indexer,
            )
            if compressor.overlap and step.of_model.page_ends is not None:
                keep_page_ends(step.of_model.page_ends, projected, bias, state)

    def _candidates(self, indexer: Any, like: Tensor) -> Candidates | None:
        return None


def _directly(operation: Any, /, *args: Any, **options: Any) -> Any:
    return operation(*args, **options)


def _form_of(module: MQALayer) -> tuple[object, ...]:
    """Layers that agree in this make the same calls."""
    role = [getattr(module.indexer, name, None) for name in ("is_candidate_source", "uses_candidates")]
    return module.compress_ratio, module.compressor is None, *role


def _forward(
    kind: CompressedAttention,
    module: MQALayer,
    x: Tensor,
    positions: Tensor,
    forward_batch: ForwardBatch,
    x_quant: object = None,
    defer_all_reduce: bool = False,
) -> Any:
    if not len(x):  # a rank without requests
        return x
    if module.fuse_wqa_wkv:
        low_q, kv = module.wqkv_a(x)[0].tensor_split([module.q_lora_rank], -1)
    else:
        low_q, kv = module.wq_a(x)[0], module.wkv(x)[0]
    low_q = attngen.linear.gated_norm(low_q, None, module.q_norm.weight.data, eps=module.eps)
    q, index = module.wq_b(low_q)[0].view(len(x), module.n_local_heads, module.head_dim), (None, None)
    if (indexer := module.indexer) is not None:
        index = indexer.wq_b(low_q)[0].view(len(x), indexer.n_heads, -1), indexer.weights_proj(x)[0]
    new = Projected(q, kv, *index, *kind.project_pooled(module, x, forward_batch))
    heads = get_attn_backend().forward(q, kv, kv, module.attn_mqa, forward_batch, projected=new)
    # With an `inv_rope`, it takes the heads for rotated back.
    low = module._project_wo_a(
        heads.view_as(q),
        positions=positions,
        forward_batch=forward_batch,
        inv_rope=True,
        wo_a_quant_freqs=None,
    )
    return module._project_wo_b(low, defer_all_reduce)


def _compressors(module: MQALayer) -> list[Any]:
    return [x for x in (module.compressor, module.indexer and module.indexer.compressor) if x is not None]


def _keep_bias_as_in_checkpoint(compressor: Any) -> None:
    """SGLang reorders an overlapping compressor's for its own kernel, whenever it loads it."""
    if compressor.overlap and "_apply_ape_hotfix" not in vars(compressor):
        if compressor.ape_converted:
            bias = compressor.ape.data
            bias.copy_(torch.cat(bias.view(2, compressor.ratio, -1).unbind(), -1))
        compressor._apply_ape_hotfix = functools.partial(setattr, compressor, "ape_converted", True)


@functools.cache
def _tables(turns: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """Layers share SGLang's complex table, and so these."""
    return turns[:positions].real.contiguous(), turns[:positions].imag.contiguous()
