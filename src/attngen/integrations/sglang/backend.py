"""The back end as SGLang sees it."""

import logging
from itertools import product
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.configs.model_config import is_deepseek_dsa, is_deepseek_v4, is_minimax_sparse
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from sglang.srt.speculative.eagle_utils import default_tree_mask_mode
from torch import Tensor

from attngen.integrations._serving.bad_values import log_bad_values, poll_bad_values
from attngen.integrations._serving.interface import require_parameters
from attngen.integrations._serving.sharing import MOST_REQUESTS
from attngen.integrations.sglang import layers, masks
from attngen.integrations.sglang.kind import AttentionKind, LayerCall, Result
from attngen.integrations.sglang.latent import LatentAttention
from attngen.integrations.sglang.ordinary import OrdinaryAttention
from attngen.integrations.sglang.sharded import ShardedLatentAttention
from attngen.integrations.sglang.steps import Step, StepBuilder

require_parameters(register_resolution_hook, "name")  # without it, nothing has checked the arguments
require_parameters(AttentionBackend.init_forward_metadata_out_graph, "forward_batch in_capture")
require_parameters(AttentionBackend.init_forward_metadata_in_graph, "forward_batch")
require_parameters(AttentionBackend.forward_extend, "q k v layer forward_batch save_kv_cache kwargs")

logger = logging.getLogger(__name__)

# Between them, these reach the kernels for decode, with and without splits, and those for prefill.
_PLANNED_BATCH_SIZES = (1, 256)
_PLANNED_QUERIES = (1, 16, 1024)


def create(runner: Any) -> "AttngenBackend":
    log_bad_values(logger)
    if runner.is_draft_worker:
        from attngen.integrations.sglang.drafts import register_draft_backends

        register_draft_backends()
    backend = AttngenBackend(runner)
    backend.plan()
    return backend


def _attention_for(runner: Any) -> AttentionKind:
    is_deterministic = get_exec().deterministic.enable_deterministic_inference
    if is_deepseek_v4(runner.model_config.hf_config):
        from attngen.integrations.sglang.models.deepseek_v4 import CompressedAttention
        from attngen.integrations.sglang.models.deepseek_v41 import SharedRowsAttention

        is_v41 = runner.model_config.hf_config.model_type == "deepseek_v41"
        return (SharedRowsAttention if is_v41 else CompressedAttention)(runner, is_deterministic)
    if is_minimax_sparse(runner.model_config.hf_config):
        from attngen.integrations.sglang.models.minimax_m3 import BlockSparseAttention

        return BlockSparseAttention(runner, is_deterministic)
    if not runner.use_mla_backend:
        return OrdinaryAttention(runner, is_deterministic)
    if get_parallel().attn_dcp_size > 1:
        return ShardedLatentAttention(runner, is_deterministic)
    if not is_deepseek_dsa(runner.model_config.hf_config):
        return LatentAttention(runner, is_deterministic)
    from attngen.integrations.sglang.sparse import SparseAttention  # SGLang's indexer is slow to import

    return SparseAttention(runner, is_deterministic)


class AttngenBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # or SGLang may replay a recording in place of the poll for bad values

    def __init__(self, runner: Any) -> None:
        super().__init__()
        layers.require_values("the model", runner, {"prefill_aware_swa": False})
        # SGLang and its wrappers read these.
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.kv_cache_dtype = runner.kv_cache_dtype
        self.runner_ids = runner.runner_ids
        self.forward_metadata: Step | None = None

        self.attention = _attention_for(runner)
        self.steps = StepBuilder(runner, self.attention.buffers)
        self._verify_mask: VerifyMask | None = None
        self._tree_size: int | None = None
        drafts = get_spec().speculative_num_draft_tokens
        if drafts and not runner.is_draft_worker:
            has_trees = runner.spec_algorithm.is_ngram() or (get_spec().speculative_eagle_topk or 1) > 1
            self._tree_size = drafts if has_trees else None
            requests = len(runner.req_to_token_pool.req_to_token)
            buffer = torch.zeros(requests * drafts * drafts, dtype=torch.bool, device=runner.device)
            self._verify_mask = VerifyMask(buffer, TreeMaskMode.QLEN_ONLY, requests, is_read=has_trees)

    def plan(self) -> None:
        drafts = get_spec().speculative_num_draft_tokens or 1
        requests = len(self.req_to_token_pool.req_to_token)
        shapes = set(product(_PLANNED_BATCH_SIZES, (*_PLANNED_QUERIES, drafts)))
        shapes |= {(MOST_REQUESTS, 1), (MOST_REQUESTS, drafts)}  # the largest steps that share prefixes
        if get_exec().deterministic.enable_deterministic_inference:
            requests = 1  # all batches run the same kernels, and a workspace for the largest could be huge
        shapes = {(min(size, requests), count) for size, count in shapes}
        steps = [self.steps.blank(*shape) for shape in sorted(shapes)]
        self.attention.plan(steps, self._tree_size)
        self.attention.workspace.allocate()

    @property
    def verify_mask(self) -> VerifyMask | None:
        """A draft model writes its trees here, where a graph can read them."""
        return self._verify_mask

    def init_forward_metadata_out_graph(self, forward_batch: ForwardBatch, in_capture: bool = False) -> None:
        poll_bad_values()
        if (trees := self.trees(forward_batch)) is None:
            return
        given = forward_batch.spec_info.custom_mask
        if given is None or given.data_ptr() == trees.data_ptr():
            return
        # N-gram drafts come with a mask of their own.
        if default_tree_mask_mode() == TreeMaskMode.FULL_MASK:
            masks.copy_trees(given, forward_batch.seq_lens, trees, self.attention.buffers)
        else:
            trees.view(-1)[: len(given)] = given[: trees.numel()]

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        if not forward_batch.forward_mode.is_idle():
            step = self.steps.build(forward_batch)
            self.forward_metadata = self.attention.prepare(step, forward_batch, self.trees(forward_batch))

    def trees(self, batch: ForwardBatch) -> Tensor | None:
        """`[requests, drafts, drafts]`: whether a draft sees another. None unless there are trees."""
        size = self._tree_size
        if size is None or self._verify_mask is None or not batch.forward_mode.is_target_verify():
            return None
        trees: Tensor = self._verify_mask.buffer.view(-1, size, size)
        return trees[: batch.batch_size]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Graphs share the buffers of eager steps, which grow as SGLang warms up for each capture."""

    def update_verify_buffers_to_fill_after_draft(self, spec_info: object, cuda_graph_bs: int | None) -> None:
        """The trees are read inside the graph, by when the drafts are done."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward(self, *args: Any, **options: Any) -> Any:
        result = super().forward(*args, **options)
        # On a rank without requests too, a layer with an indexer of its own expects that one's result first.
        return (None, result) if "idx_q" in options and isinstance(result, Tensor) else result

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: RadixAttention,
        forward_batch: ForwardBatch,
        save_kv_cache: bool = True,
        **options: Any,
    ) -> Result:
        assert self.forward_metadata is not None
        if "q_rope" not in options:  # with it, q has only a part of each head
            q = q.reshape(-1, layer.tp_q_head_num, layer.head_dim)
        call = LayerCall(q, k, v, layer, forward_batch, save_kv_cache, options)
        result = self.attention.run(self.forward_metadata, call)
        return result if isinstance(result, tuple) else result.flatten(1)

    forward_decode = forward_extend
