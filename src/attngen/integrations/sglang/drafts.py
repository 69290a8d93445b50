"""The back ends of a draft model: one for its steps, and one for catching up with the accepted tokens."""

import copy
import functools
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.trtllm_mla_backend import TRTLLMMLABackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.speculative.draft_utils import DraftBackendFactory
from sglang.srt.speculative.spec_utils import resolve_draft_decode_window

from attngen.integrations._serving.interface import require_parameters
from attngen.integrations.sglang.backend import AttngenBackend
from attngen_sglang import NAME

require_parameters(
    DraftBackendFactory._create_backend, "backend_name backend_map error_template stamps_children"
)


class DraftExtendBackend(AttngenBackend):
    pass


class DraftStepsBackend(AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, branches: int, depth: int) -> None:
        super().__init__()
        if any(resolve_draft_decode_window(runner)):  # Llama's EAGLE3 puts it in its layers instead
            raise ValueError(
                "The attention back end attngen does not serve --speculative-draft-window-size "
                f"with {type(runner.model).__name__}."
            )
        self.runner_ids = runner.runner_ids
        self._branches, self._depth = branches, depth
        self._shared = AttngenBackend(runner)
        self.attn_backends = [copy.copy(self._shared) for _ in range(depth - 1)]

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """As in `AttngenBackend`, there is none."""

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        if forward_batch.forward_mode.is_idle():
            return
        steps = self._shared.steps.build_drafts(forward_batch, self._branches, self._depth)
        for backend, step in zip(self.attn_backends, steps, strict=True):
            backend.forward_metadata = backend.attention.prepare(step, forward_batch, None)


@functools.cache
def register_draft_backends() -> None:
    """SGLang has no registry for them: its factory is handed a fixed table, to which this adds."""
    create = DraftBackendFactory._create_backend

    def create_with_attngen(
        factory: DraftBackendFactory,
        backend_name: str,
        backend_map: dict[str, Any],
        error_template: str,
        stamps_children: bool = False,
    ) -> Any:
        def ours() -> tuple[str, AttentionBackend]:
            runner = factory.draft_model_runner
            if stamps_children:
                return NAME, DraftStepsBackend(runner, factory.topk, factory.speculative_num_steps)
            return NAME, DraftExtendBackend(runner)

        return create(factory, backend_name, backend_map | {NAME: ours}, error_template, stamps_children)

    DraftBackendFactory._create_backend = create_with_attngen
    # SGLang captures this graph only for instances of a few classes. It asks nothing else of this one.
    TRTLLMMLABackend.register(DraftExtendBackend)
