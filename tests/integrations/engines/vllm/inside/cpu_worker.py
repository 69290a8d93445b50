"""vLLM's worker for the CPU, without its compiled extension."""

import contextlib

import torch
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.v1.worker.cpu_worker import CPUWorker

torch.ops._C.init_cpu_memory_env = lambda nodes: None
SparseAttnIndexer.forward_native = SparseAttnIndexer.forward_cuda


class Worker(CPUWorker):
    def _maybe_get_memory_pool_context(self, *args, **keywords):
        return contextlib.nullcontext()
