"""Attention over a pool of keys and values."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_memory, get_schedule
from torch import Tensor

import attngen
from attngen.integrations._serving.invariance import INVARIANT
from attngen.integrations._serving.planning import blank, has_kernels
from attngen.integrations.sglang import fusion, layers, masks
from attngen.integrations.sglang.kind import AttentionKind, LayerCall, Result
from attngen.integrations.sglang.steps import Step


class _Settings(NamedTuple):
    """What is fixed for a layer."""

    scale: float
    causal: bool
    window: tuple[int, int] | None
    softcap: float | None
    chunk_size: int | None
    slopes: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    is_cross: bool
    is_in_window_pool: bool
    sees_whole_images: bool

    @property
    def may_share_prefixes(self) -> bool:
        is_plain = self.window is None and self.chunk_size is None and self.slopes is None
        return is_plain and not self.is_in_window_pool


class OrdinaryAttention(AttentionKind):
    def __init__(self, runner: Any, is_deterministic: bool) -> None:
        super().__init__(runner, is_deterministic)
        self._settings: dict[RadixAttention, _Settings] = {}
        self._invariance: dict[str, Any] = {}
        if is_deterministic:
            self._invariance = INVARIANT if _cuts_prompts() else {"batch_invariant": True}
        # Baichuan keeps its slopes beside the layer, and passes them on only on Ascend's cards.
        self._slopes = {
            layer: slopes.float()
            for _, layer, caller in layers.layers_of(runner.model)
            if isinstance(slopes := getattr(caller, "alibi_slopes", None), Tensor)
        }

        # Gemma 3 shows an image's tokens to one another in every layer, and Gemma 4 in those with a window.
        config = runner.model_config
        self._has_images_everywhere = config.hf_config.architectures[0] == "Gemma3ForConditionalGeneration"
        in_windows = getattr(config.hf_text_config, "use_bidirectional_attention", None) == "vision"
        self._has_images = config.is_multimodal and (self._has_images_everywhere or in_windows)
        settings = [self._settings_of(layer) for _, layer, _ in layers.layers_of(runner.model)]
        self._shares_prefixes &= not config.is_encoder_decoder and any(x.may_share_prefixes for x in settings)

    def plan(self, steps: Sequence[Step], drafts: int | None) -> None:
        runner, planned = self._runner, set()
        for name, layer, caller in layers.layers_of(runner.model):
            layers.require_values(name, layer, layers.PLAIN_LAYER)
            settings = self._settings_of(layer)
            if not settings.causal and not runner.model_config.is_generation:
                # SGLang would reuse or compute a prefix, whose keys depend on what follows it.
                _require_whole_prompts(f"{name} attends in both directions")
            if self._is_deterministic and (settings.window or settings.chunk_size):
                _require_whole_prompts(f"{name} has a window or chunks under deterministic inference")
            sinks = blank(layer.tp_q_head_num, dtype=torch.float32) if layers.has_sinks(caller) else None
            shapes = [(layer.tp_k_head_num, layer.head_dim), (layer.tp_v_head_num, layer.v_head_dim)]
            caches = [blank(2, runner.page_size, *shape, dtype=runner.kv_cache_dtype) for shape in shapes]
            k, v = (blank(1, *shape, dtype=runner.dtype) for shape in shapes)
            if (preparation := fusion.preparation_of(caller, runner)) is not None:
                q = blank(1, layer.tp_q_head_num, layer.head_dim, dtype=runner.dtype)
                options = preparation.options(q, blank(1))
                if has_kernels(
                    torch.device(runner.device), _append, k, v, caches, blank(1), settings, **options
                ):
                    fusion.take_over(caller, preparation)
            kind = repr((settings._replace(k_scale=None, v_scale=None), sinks, layer.tp_q_head_num, shapes))
            if kind in planned:
                continue
            planned.add(kind)

            self.workspace.plan(name, _append, k, v, caches, blank(1), settings)
            for step in steps:
                tokens = len(step.kv_lens) * step.max_seqlen_q
                q = blank(tokens, layer.tp_q_head_num, layer.head_dim, dtype=runner.dtype)
                if step.max_seqlen_q == drafts:
                    forms = [step, step._replace(tree=blank(tokens, -(-drafts // 32)))]
                else:
                    forms = [step]
                forms += [self._with_shared_prefixes(form) for form in forms]
                for form in (
                    [step] if step.key_blocks else [*forms, step._replace(key_ranges=blank(tokens, 2))]
                ):
                    self.workspace.plan(name, self._attend, q, caches, form, settings, sinks)

    def prepare(self, step: Step, batch: ForwardBatch, trees: Tensor | None) -> Step:
        if trees is not None:
            step = step._replace(tree=masks.tree_bits(trees, self.buffers))
        if self._has_images and batch.forward_mode.is_extend_without_speculative() and batch.mm_inputs:
            ranges = masks.image_ranges(
                batch.mm_inputs, batch.extend_prefix_lens_cpu, batch.extend_seq_lens_cpu
            )
            if ranges is not None:
                ranges = ranges.pin_memory() if step.kv_lens.is_cuda else ranges  # or the copy may wait
                return step._replace(key_ranges=self.buffers.copy("key_ranges", ranges))
        return self._with_shared_prefixes(step)

    def run(self, step: Step, call: LayerCall) -> Result:
        sinks, return_lse, positions = call.take("sinks", "return_lse", fusion.KEYWORD)
        k, v, layer, batch = call.k, call.v, call.layer, call.batch
        settings = self._settings_of(layer)
        keys, values = self._runner.token_to_kv_pool.layer_router.read(layer.layer_id).kv()
        caches = [
            paged_kv_view(keys, self._runner.page_size, layer.tp_k_head_num, layer.head_dim),
            paged_kv_view(values, self._runner.page_size, layer.tp_v_head_num, layer.v_head_dim),
        ]
        slots = batch.encoder_out_cache_loc if settings.is_cross else batch.out_cache_loc
        if settings.is_in_window_pool:
            assert step.window_page_table is not None and step.window_slots is not None
            step, slots = step._replace(page_table=step.window_page_table), step.window_slots
        if call.saves and k is not None and v is not None:
            if len(slots) != len(k):  # either may have been padded since the step was built
                k, v, slots = k[: len(slots)], v[: len(slots)], slots[: len(k)]
            options = (
                {}
                if positions is None
                else fusion.PREPARATIONS[layer].options(call.q[: len(k)], positions[: len(k)])
            )
            _append(k, v, caches, slots, settings, **options)

        sinks = None if sinks is None else self.buffers.converted("sinks", sinks, torch.float32)
        result: Tensor | tuple[Tensor, Tensor] = self.workspace.run(
            self._attend, call.q, caches, step, settings, sinks, call.out, return_lse
        )
        return (result[0].flatten(1), result[1]) if isinstance(result, tuple) else result

    def _attend(
        self,
        q: Tensor,
        caches: list[Tensor],
        step: Step,
        settings: _Settings,
        sinks: Tensor | None,
        out: Tensor | None = None,
        return_lse: bool = False,
        workspace: Tensor | None = None,
    ) -> Result:
        kv_lens = step.encoder_lens if settings.is_cross else step.kv_lens
        assert kv_lens is not None
        return attngen.paged_attention(
            q,
            caches[0],
            caches[1],
            step.page_table,
            kv_lens,
            kv_starts=None if settings.is_cross else step.encoder_lens,
            cu_seqlens_q=step.cu_seqlens_q,
            max_seqlen_q=step.max_seqlen_q,
            causal=settings.causal,
            scale=settings.scale,
            window=settings.window,
            softcap=settings.softcap,
            chunk_size=settings.chunk_size,
            alibi_slopes=settings.slopes,
            sinks=sinks,
            tree_mask=step.tree if settings.causal else None,
            key_ranges=step.key_ranges if settings.sees_whole_images else None,
            shared_prefixes=step.shared_prefixes if settings.may_share_prefixes else None,
            query_key_blocks=step.key_blocks[0] if step.key_blocks else None,
            key_block_size=step.key_blocks[1] if step.key_blocks else None,
            k_scale=settings.k_scale,
            v_scale=settings.v_scale,
            return_softmax="lse" if return_lse else None,
            out=out,
            workspace=workspace,
            **self._invariance,
        )

    def _settings_of(self, layer: RadixAttention) -> _Settings:
        if layer not in self._settings:
            self._settings[layer] = self._read_settings(layer)
        return self._settings[layer]

    def _read_settings(self, layer: RadixAttention) -> _Settings:
        config = self._runner.model_config
        reach = layer.sliding_window_size  # the query's own token is not counted
        has_window = reach is not None and reach >= 0 and not layer.is_cross_attention
        window_pool = self._runner.token_to_kv_pool.layer_router.sub_pool(IdSpaceKind.SLIDING_WINDOW)
        return _Settings(
            scale=layer.scaling,
            causal=layer.attn_type == AttentionType.DECODER and not layer.is_cross_attention,
            window=(reach, reach) if has_window else None,
            softcap=layer.logit_cap or None,
            chunk_size=config.attention_chunk_size if layer.use_irope else None,
            slopes=self._slopes.get(layer),
            k_scale=self._cache_scale(layer.k_scale),
            v_scale=self._cache_scale(layer.v_scale),
            is_cross=layer.is_cross_attention,
            is_in_window_pool=window_pool is not None and layer.layer_id in window_pool.layer_ids,
            sees_whole_images=self._has_images and (has_window or self._has_images_everywhere),
        )

    def _cache_scale(self, scale: Tensor | float | None) -> Tensor | None:
        """A checkpoint may have scales whatever the cache's dtype, but they apply only to FP8."""
        if scale is None or self._runner.kv_cache_dtype.itemsize > 1:
            return None
        # Of a parameter this is a view, and so follows an update of the weights.
        return torch.as_tensor(scale, dtype=torch.float32, device=self._runner.device).detach().view(1)


def _cuts_prompts() -> bool:
    return not get_memory().disable_radix_cache or (get_schedule().chunked_prefill_size or -1) > 0


def _require_whole_prompts(reason: str) -> None:
    if _cuts_prompts():
        raise ValueError(f"{reason}, so attngen needs --disable-radix-cache and --chunked-prefill-size -1.")


def _append(
    k: Tensor, v: Tensor, caches: list[Tensor], slots: Tensor, settings: _Settings, **options: Any
) -> None:
    attngen.append_kv(
        k,
        v,
        caches[0],
        caches[1],
        slot_mapping=slots,
        k_scale=settings.k_scale,
        v_scale=settings.v_scale,
        **options,
    )
