"""vLLM's worker for the CPU, without its compiled extension."""

import contextlib
import inspect

import torch
from triton.runtime.interpreter import InterpretedFunction
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

torch.ops._C.init_cpu_memory_env = lambda nodes: None
# Context parallelism counts these, which only a compiled kernel lists.
InterpretedFunction.constexprs = property(
    lambda kernel: [
        p for p in inspect.signature(kernel.fn).parameters.values() if p.annotation is not p.empty
    ]
)
mamba_utils._TEMPORAL_TILES = 1  # the interpreter pays for each program that copies a part of a state
SparseAttnIndexer.forward_native = SparseAttnIndexer.forward_cuda
# It would put Triton kernels in the place of torch's, whose products in bfloat16 the interpreter gets wrong.
batch_invariant.enable_batch_invariant_mode = lambda: None


def quantise_rows(x, *_, **__):
    """vLLM's own is a Triton kernel with a program for each row, too slow to interpret."""
    scales = (x.float().abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scales).to(torch.float8_e4m3fn), scales


deepseek_v2.per_token_group_quant_fp8 = quantise_rows


class Worker(CPUWorker):
    def init_device(self):
        init_workspace_manager(torch.device("cpu"))  # as the worker for CUDA does
        super().init_device()

    def _maybe_get_memory_pool_context(self, *args, **keywords):
        return contextlib.nullcontext()
