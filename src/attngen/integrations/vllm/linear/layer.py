"""What the linear layers share: a convolution and then a mixer, over vLLM's two pools of states."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import CompilationMode, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import get_mamba_num_speculative_blocks
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry

import attngen
from attngen import linear
from attngen.integrations._serving.planning import blank
from attngen.integrations.vllm.common import logger
from attngen.integrations.vllm.linear.choice import HOW_TO_DECLINE, reason_to_decline
from attngen.integrations.vllm.linear.metadata import Call, LinearBackend
from attngen.integrations.vllm.steps import Limits, Step, plan
from attngen.integrations.vllm.workspace import Layout, Workspace
from attngen_vllm import is_chosen

CHUNK = 64  # a prompt that is cut at multiples of this keeps its bits
_PLANNED_SLOTS = 1024
_OWN_KERNELS = (
    "vllm.model_executor.layers.mamba.",
    "vllm.third_party.flash_linear_attention.",
    "vllm.models.",
)


class ServedLayer:
    """The first base of a layer whose last is vLLM's. One that attngen does not serve acts as that."""

    prefix: str
    activation: str
    conv1d: Any
    kv_cache: tuple[Tensor, ...]
    get_state_shape: Any
    get_state_dtype: Any

    def __init__(self, *args: Any, **keywords: Any) -> None:
        warmed_before = set(_kernels_to_warm())
        super().__init__(*args, **keywords)
        config = get_current_vllm_config()
        if not is_chosen(config):  # by an earlier engine of this process only
            self._step_aside()
        elif reason := reason_to_decline(config) or self._plan(config):
            logger.warning_once("%s keeps vLLM's kernels: %s.", type(self).__name__, reason)
            self._step_aside()
        else:
            logger.info_once("attngen serves %s, in place of any kernel named above.", type(self).__name__)
            self._take_over(is_compiled=config.compilation_config.mode != CompilationMode.NONE)
            for kernel in set(_kernels_to_warm()) - warmed_before:
                if kernel.__module__.startswith(_OWN_KERNELS):
                    del _kernels_to_warm()[kernel]

    def get_attn_backend(self) -> type[LinearBackend]:
        return LinearBackend

    def get_cache_checkpoint_alignment(self) -> int:
        return self.get_prefill_chunk_alignment()

    def get_prefill_chunk_alignment(self) -> int:
        return CHUNK if self._invariance else 1

    def reserve_workspace(self) -> None:
        self._workspace.reserve(self._scratch_bytes, self._convolved(self._limits.tokens))

    def _conv_activation(self) -> str:
        return self.activation

    def _blank_gates(self, tokens: int) -> tuple[Tensor, ...]:
        """What `_mix` gets for each token beside the convolution's result, for a plan."""
        raise NotImplementedError

    def _mix(self, convolved: Tensor, *gates: Tensor, **options: Any) -> None:
        """Calls the mixer, with these options too."""
        raise NotImplementedError

    def _norm(self, x: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
        raise NotImplementedError

    def _rehearse_norm(self, result: Tensor) -> None:
        self._norm(result, torch.empty_like(result))

    def _take_over(self, is_compiled: bool) -> None:
        """Turns off what would lead past `_serve`. A compiler fuses the norm with its neighbours itself."""

    def _step_aside(self) -> None:
        """Goes back to vLLM's version of each method and property."""
        heirs, theirs = type(self).__mro__, type(self).__bases__[-1]
        for name in {name for ours in heirs[: heirs.index(theirs)] for name in vars(ours)}:
            if not name.startswith("__") and hasattr(getattr(theirs, name, None), "__get__"):
                setattr(self, name, getattr(theirs, name).__get__(self))

    def _serve(self, x: Tensor, *gates: Tensor, out: Tensor) -> None:
        """From the projection's `[tokens, channels]` to `[tokens, heads, value_dim]`."""
        by_layer = get_forward_context().attn_metadata
        if (step := by_layer.get(self.prefix) if isinstance(by_layer, dict) else None) is None:
            self.reserve_workspace()  # in the run that measures memory
            out.zero_()
            return
        tensors = (x, out, *gates)
        if step.num_actual_tokens != len(x):
            tensors = tuple(tensor[: step.num_actual_tokens] for tensor in tensors)
        for call in step.calls:
            self._make(call, self.kv_cache, *tensors)

    def _make(self, call: Call, pools: tuple[Tensor, ...], x: Tensor, *others: Tensor) -> None:
        (convolved,) = self._workspace.tensors(x, self._convolved(len(x)))
        if "cu_seqlens" not in call.mixer:
            x, convolved, others = x[:, None], convolved[:, None], tuple(other[:, None] for other in others)
        weight, inputs = self.conv1d.weight[:, 0], pools[0].mT if self._has_channels_first else pools[0]
        linear.causal_conv(x, weight, self.conv1d.bias, state=inputs, out=convolved, **call.conv)
        out, *gates = others
        self._mix(convolved, *gates, state=pools[1], out=out, **call.mixer, **self._invariance)

    def _convolved(self, tokens: int) -> Layout:
        return (tokens, len(self.conv1d.weight)), self._dtype

    def _plan(self, config: Any) -> str | None:
        """Gives the reason if no library could serve the layer. A kernel that this one lacks is an error."""
        if self._conv_activation() not in ("silu", "swish"):
            return f"attngen's convolution has no {self._conv_activation()}"
        self._dtype, self._workspace = config.model_config.dtype, Workspace()
        self._has_channels_first = is_conv_state_dim_first()
        self._invariance = {"batch_invariant": True} if envs.VLLM_BATCH_INVARIANT else {}
        self._limits = Limits.of(config, config.cache_config.block_size)
        shapes, dtypes = tuple(self.get_state_shape()), self.get_state_dtype()
        if self._invariance and dtypes[1] != torch.float32:
            raise ValueError(
                f"attngen cannot serve VLLM_BATCH_INVARIANT with states in {dtypes[1]}, which are rounded "
                "wherever a prompt is cut: pass --mamba-ssm-cache-dtype float32"
            )
        pools = tuple(
            blank(_PLANNED_SLOTS, *shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        drafts, checkpoints = (
            get_mamba_num_speculative_blocks(config),
            config.cache_config.enable_prefix_caching,
        )
        form = type(self).__name__, self._dtype, shapes, dtypes, drafts, checkpoints, *self._invariance
        rehearse = partial(self._rehearse, pools, drafts, checkpoints)
        try:
            self._scratch_bytes = plan(f"layer {self.prefix}", form, self._limits, rehearse)
        except attngen.NoKernelError as error:
            raise attngen.NoKernelError(f"{error}\nOr: {HOW_TO_DECLINE}") from None
        except ValueError as error:
            return str(error).partition(": ")[2]  # without the layer's name, so that it is logged once
        return None

    def _rehearse(self, pools: tuple[Tensor, ...], drafts: int, checkpoints: bool, step: Step) -> None:
        """Makes the layer's calls for a step on tensors without memory."""
        requests, offsets = len(step.seq_lens), step.query_start_loc
        slots, has_state = blank(requests, 1 + drafts), blank(requests, dtype=torch.bool)
        calls = [Call.of_any(offsets, slots[:, 0], has_state, None)]
        if checkpoints:
            calls.append(Call.of_any(offsets, slots[:, 0], has_state, blank(requests, 2)))
        if drafts:
            calls.append(Call.of_drafts(offsets, slots, blank(requests)))
        if step.tokens == requests:
            calls.append(Call.of_decodes(slots[:, 0], has_state))
        x = blank(step.tokens, len(self.conv1d.weight), dtype=self._dtype)
        out = blank(step.tokens, *pools[1].shape[1:3], dtype=self._dtype)
        for call in calls:
            self._make(call, pools, x, out, *self._blank_gates(step.tokens))
        self._rehearse_norm(out)


def is_served(layer: Any) -> bool:
    return isinstance(layer, ServedLayer) and layer.get_attn_backend() is LinearBackend


def split_heads(convolved: Tensor, *shapes: tuple[int, int]) -> list[Tensor]:
    """Views of consecutive columns, each as `[..., heads, size]`."""
    parts = convolved.split_with_sizes([heads * size for heads, size in shapes], -1)
    return [torch.unflatten(part, -1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _kernels_to_warm() -> dict[Any, Any]:
    """Those that vLLM will compile before it serves."""
    registry = JitWarmupRegistry._active.get()
    kernels: dict[Any, Any] = {} if registry is None else registry._registrations
    return kernels
