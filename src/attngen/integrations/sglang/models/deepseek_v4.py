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
from attngen._layer.compression import Compressor, PackedRows, Paged, choose_rows, compress, index_queries
from attngen._layer.tokens import Tokens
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


class _Projected(NamedTuple):
    """Each has a row for each token."""

    q: Tensor
    kv: Tensor
    pooled: Tensor | None = None  # values and gates
    index_pooled: Tensor | None = None
    index_q: Tensor | None = None
    index_weights: Tensor | None = None


class _Shared(NamedTuple):
    """What the layers of a step share. The dicts go by the ratio."""

    sequences: Tensor | None
    positions: Tensor
    window: attngen.mla.Ranges
    visible: dict[int, Any]  # the compressed rows of each token, as the indexer or attention takes them
    state_tables: dict[int, Tensor]
    page_ends: PageEnds | None = None


class CompressedAttention(AttentionKind):
    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        self._pools, self._drafts = Pools(runner), get_spec().speculative_num_draft_tokens or 0
        self._window: int = runner.model_config.window_size
        self._longest: int = runner.req_to_token_pool.req_to_token.shape[1]
        self._modules: dict[Any, MQALayer] = {
            layer: module for _, layer, module in layers.layers_of(runner.model)
        }
        self._ratios = {module.compress_ratio for module in self._modules.values()} - {0}
        for name, layer, module in layers.layers_of(runner.model):
            layers.require_values(name, layer, layers.PLAIN_LAYER)
            layers.require_values(
                name, module, {"__class__": MQALayer, "is_dsv41": False, "q_head_norm": True}
            )
            layers.require_values(name, module.indexer, {"use_fp4_indexer": False})
            module.forward = functools.partial(_forward, module)
            for compressor in _compressors(module):
                _keep_bias_as_in_checkpoint(compressor)

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        for module in {module.compress_ratio: module for module in self._modules.values()}.values():
            for step in steps:
                requests, each = len(step.kv_lens), step.max_seqlen_q
                step = step._replace(window_page_table=step.page_table)
                is_prompt = each > max(self._drafts, 1)
                step = self._with_shared(
                    step, blank(requests), [each] * requests if is_prompt else None, requests * each
                )
                new = _blank_projections(module, requests * each, self._runner.dtype)
                out = torch.empty_like(new.q)
                # As arguments, the caches lose their memory. A call that began with a real one would run.
                caches = self._pools.caches(module.layer_id, _compressors(module))
                self.workspace.plan(f"layer {module.layer_id}", self._serve, module, new, caches, step, out)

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
        self._serve(module, new, self._pools.caches(module.layer_id, _compressors(module)), step, out[:rows])
        return out

    def _with_shared(self, step: Step, requests: Tensor, prompt_lens: list[int] | None, count: int) -> Step:
        """Without `prompt_lens`, all requests have equally many tokens."""
        assert step.window_page_table is not None
        tokens, tables = Tokens.ragged(step.cu_seqlens_q, step.kv_lens, count), {}
        longest = self._longest if prompt_lens is None else max(prompt_lens)
        found: dict[int, Any] = {}
        for ratio in self._ratios:
            if ratio != OVERLAPPING_RATIO:
                found[ratio] = attngen.mla.Ranges(
                    step.page_table, tokens.complete_groups(ratio), max(longest // ratio, 1)
                )
                tables[ratio] = requests.int()[:, None]
                continue
            tables[ratio] = self._pools.rings_by_page(step)
            if prompt_lens is None:
                found[ratio] = (tokens.lengths // ratio).view(len(step.kv_lens), -1)
            else:
                bounds = sum(prompt_lens) // ratio, longest // ratio
                found[ratio] = PackedRows.of(tokens, step.cu_seqlens_q, step.kv_lens, ratio, *bounds)
        window = attngen.mla.Ranges(step.window_page_table, tokens.windows(self._window), self._window)
        return step._replace(of_model=_Shared(tokens.sequences, tokens.positions(), window, found, tables))

    def _serve(self, module: MQALayer, new: _Projected, caches: Caches, step: Step, out: Tensor) -> None:
        self._append(module, new, caches, step)
        self._attend(module, new, caches, step, out)

    def _append(self, module: MQALayer, new: _Projected, caches: Caches, step: Step) -> None:
        rope, plain, shared = _tables(module.freqs_cis, self._longest), module.qk_nope_head_dim, step.of_model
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
            rope=rope,
            rope_interleaved=True,
        )
        parts = _compressors(module), (new.pooled, new.index_pooled), caches.rows, caches.states
        for compressor, projected, rows, state in zip(*parts, strict=False):
            assert projected is not None
            bias = compressor.ape.data
            compress(
                Compressor(
                    compressor.ratio, compressor.overlap, bias, compressor.norm.weight.data, self._drafts
                ),
                projected,
                Paged(rows, step.page_table),
                Paged(state, shared.state_tables[compressor.ratio]),
                step.kv_lens,
                rope,
                cu_seqlens_q=step.cu_seqlens_q,
                norm_eps=module.eps,
                power_of_two=compressor.is_in_indexer,
            )
            if compressor.overlap and shared.page_ends is not None:
                keep_page_ends(shared.page_ends, projected, bias, state)

    def _attend(self, module: MQALayer, new: _Projected, caches: Caches, step: Step, out: Tensor) -> None:
        rope, shared, rows = _tables(module.freqs_cis, self._longest), step.of_model, {}
        run = _directly if new.q.is_meta else self.workspace.run
        if module.compressor is not None:
            chosen = shared.visible[module.compress_ratio]
            if module.indexer is not None:
                assert new.index_q is not None and new.index_weights is not None
                q, scales = index_queries(new.index_q, rope, shared.positions)
                leading = chosen.shape if isinstance(chosen, Tensor) else (len(q),)
                queries = q.view(*leading, *q.shape[1:]), scales.view(*leading, -1)
                keys = Paged(caches.rows[1], step.page_table)
                # The model also scales the weights by positive constants, which change no choice.
                chosen = run(
                    choose_rows, queries, new.index_weights.float(), keys, chosen, k=module.indexer.index_topk
                )
            rows = {"extra_cache": caches.rows[0], "extra_indices": chosen}
        first_head = module.attn_tp_rank * module.n_local_heads
        run(
            attngen.mla.sparse,
            new.q,
            caches.window,
            shared.window,
            scale=module.softmax_scale,
            rope_dim=0,
            sinks=module.attn_sink.data[first_head : first_head + module.n_local_heads],
            sequences=shared.sequences,
            inverse_rope=rope,
            positions=shared.positions,
            batch_invariant=self._is_deterministic,
            out=out,
            **rows,
        )


def _directly(operation: Any, /, *args: Any, **options: Any) -> Any:
    return operation(*args, **options)


def _forward(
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
    q = module.wq_b(low_q)[0].view(len(x), module.n_local_heads, module.head_dim)
    more = [compressor.compute_kv_score(x, forward_batch) for compressor in _compressors(module)]
    if (indexer := module.indexer) is not None:
        more += (
            indexer.wq_b(low_q)[0].view(len(x), indexer.n_heads, indexer.head_dim),
            indexer.weights_proj(x)[0],
        )
    heads = get_attn_backend().forward(
        q, kv, kv, module.attn_mqa, forward_batch, projected=_Projected(q, kv, *more)
    )
    # With an `inv_rope`, it takes the heads for rotated back.
    low = module._project_wo_a(
        heads.view_as(q),
        positions=positions,
        forward_batch=forward_batch,
        inv_rope=True,
        wo_a_quant_freqs=None,
    )
    return module._project_wo_b(low, defer_all_reduce)


def _blank_projections(module: MQALayer, tokens: int, dtype: torch.dtype) -> _Projected:
    more = [blank(tokens, 2 * x.coff * x.head_dim, dtype=torch.float32) for x in _compressors(module)]
    if (indexer := module.indexer) is not None:
        more += (blank(tokens, indexer.n_heads, *rest, dtype=dtype) for rest in ([indexer.head_dim], []))
    q = blank(tokens, module.n_local_heads, module.head_dim, dtype=dtype)
    return _Projected(q, blank(tokens, module.head_dim, dtype=dtype), *more)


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
