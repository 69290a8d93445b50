"""Runs in vLLM's process: starts an engine for each case in turn, and replies with its answers."""

import gc
import os
import sys
import time
import traceback
from types import SimpleNamespace
from unittest import mock

import torch
from tests.integrations.engines import processes

ON_GPU = torch.cuda.is_available()
SETTINGS = {
    "attention_backend": "ATTNGEN",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 1024 if ON_GPU else 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256 if ON_GPU else 64,
    "max_logprobs": -1,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.02,
    "enforce_eager": not ON_GPU,
    "disable_log_stats": False,
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
    },
}


class NoExperts(torch.nn.Module):
    """Stands for gpt-oss's experts, whose kernels may be absent. The checkpoint's give 0 too."""

    def __init__(self, *args, **keywords):
        super().__init__()

    def forward(self, x):
        return torch.zeros_like(x)


def do_without_experts():
    from vllm.model_executor.models import gpt_oss

    load = gpt_oss.GptOssForCausalLM.load_weights
    gpt_oss.TransformerBlock.mlp_cls = NoExperts
    gpt_oss.GptOssForCausalLM.load_weights = lambda model, weights: load(
        model, ((name, weight) for name, weight in weights if ".mlp." not in name)
    )


def do_without_deep_gemm_and_cute():
    """vLLM's indexer asks for the first, which attngen never calls. Triton does the work of the second."""
    from vllm.model_executor.layers import sparse_attn_indexer

    sparse_attn_indexer.has_deep_gemm = lambda: True
    absent = SimpleNamespace(fused_q_cutedsl=None, is_fused_q_cutedsl_supported=lambda *_, **__: False)
    sys.modules["vllm.models.deepseek_v32.nvidia.ops.fused_q_cutedsl"] = absent


def set_cache_scales(model):
    for layer in model.modules():
        if hasattr(layer, "_k_scale"):
            for name, scale in (("k", 0.25), ("v", 3.0)):
                getattr(layer, f"_{name}_scale").fill_(scale)
                setattr(layer, f"_{name}_scale_float", scale)


def generate(llm, rounds, tokens, logprobs):
    from vllm import SamplingParams

    options = SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, logprobs=-1 if logprobs else None
    )
    reply = {"answers": [], "rows": [], "cached": []}
    for prompts in rounds:
        for request in llm.generate([{"prompt_token_ids": p} for p in prompts], options, use_tqdm=False):
            (answer,) = request.outputs
            reply["answers"].append(list(answer.token_ids))
            reply["cached"].append(request.num_cached_tokens)
            reply["rows"] += [[row[i].logprob for i in range(len(row))] for row in answer.logprobs or ()]
    reply["metrics"] = {metric.name: getattr(metric, "value", None) for metric in llm.get_metrics()}
    return reply


def encode(llm, prompts):
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    results = llm.encode(requests, pooling_task="token_embed", use_tqdm=False)
    return {"rows": [row for result in results for row in result.outputs.data.float().tolist()]}


def run_case(model, rounds, tokens=0, settings=(), variables=(), logprobs=True, layers=None):
    from tests.integrations.engines.vllm.inside import layer_checks, linear_checks, sparse_parts, watching
    from vllm import LLM, envs
    from vllm.distributed import cleanup_dist_env_and_memory

    watching.calls.clear()
    watching.alarms.clear()
    watching.captured_sharing.clear()
    envs.disable_envs_cache()
    if "gpt_oss" in model:
        do_without_experts()
    if "deepseek_v32" in model:
        do_without_deep_gemm_and_cute()
    if model.endswith("deepseek_v4"):
        sparse_parts.adjust_deepseek_v4()
    if model.endswith("deepseek_v41"):
        sparse_parts.adjust_deepseek_v41()
    if model.endswith("minimax_m3"):
        sparse_parts.adjust_minimax_m3()
    if "kimi_linear" in model and not ON_GPU:
        import tests.integrations.engines.vllm.inside.cpu_kimi  # noqa: F401
    settings = SETTINGS | dict(settings)
    with mock.patch.dict(os.environ, variables):
        llm = LLM(model, **settings)
        try:
            if settings.get("kv_cache_dtype") in ("fp8", "fp8_e5m2"):
                llm.apply_model(set_cache_scales)
            llm.collective_rpc(watching.start_up_is_over)
            reply = generate(llm, rounds, tokens, logprobs) if tokens else encode(llm, *rounds)
            reply |= llm.collective_rpc(watching.seen)[0]
            if layers:
                checks = {
                    "ordinary": layer_checks.CHECKS,
                    "latent": [layer_checks.latent_invariance_to_chunks],
                    "linear": linear_checks.CHECKS,
                    "windows": [sparse_parts.drafts_that_see_one_another],
                }
                reply["layers"] = layer_checks.run_all(llm.llm_engine.vllm_config, checks[layers])
        finally:
            llm.llm_engine.engine_core.shutdown()
            del llm
            cleanup_dist_env_and_memory()
    return reply


def serve(cases, niceness):
    os.nice(niceness)
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        import vllm.v1.worker.cpu.shm  # which must patch torch before the rest of vLLM loads
    import vllm.model_executor.models.registry
    import vllm.plugins

    vllm.plugins.load_general_plugins()
    replies = {"imported_unasked": "attngen" in sys.modules}
    # A process of its own for each architecture would import vLLM again.
    vllm.model_executor.models.registry._run_in_subprocess = lambda function: function()
    # To measure memory, vLLM would compile the kernels of every option of sampling: most of a start's time.
    vllm.SamplingParams.for_sampler_warmup = staticmethod(lambda: vllm.SamplingParams(temperature=0))

    from tests.integrations.engines.vllm.inside import watching

    watching.start()
    collect = gc.collect
    if not ON_GPU:  # vLLM asks nine times for each engine, which is a third of its time
        gc.collect = lambda generation=2: 0
    for name, case in cases.items():
        start = time.monotonic()
        try:
            replies[name] = run_case(**case)
        except Exception:
            replies[name] = {"failure": traceback.format_exc()}
        collect()
        print(f"case {name} took {time.monotonic() - start:.1f} s", flush=True)
    return replies


if __name__ == "__main__":
    processes.answer(serve)
