"""Times whole requests in vLLM, on a model with random weights and one attention back end."""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

VOCABULARY = 32000
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "max_position_embeddings": 65536,
}
LLAMA_8B = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
QWEN_9B = _COMMON | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}
ENGINE = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "disable_log_stats": False,  # for each request's times
    "max_model_len": 65536,
    "max_num_seqs": 64,
    "max_num_batched_tokens": 8192,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32, 48, 64],
    },
    # Each load's first run warms up what it needs.
    "kernel_config": dict.fromkeys(
        ["enable_jit_warmup", "enable_cutedsl_warmup", "enable_flashinfer_autotune"], False
    ),
}
LONGEST_WARM_UP = 16384


class Load(NamedTuple):
    """Requests that arrive together."""

    requests: int
    shared_tokens: int
    own_tokens: int
    generated_tokens: int


LOADS = {
    "chat": Load(64, 0, 2048, 128),
    "long": Load(2, 0, 60000, 128),
    "shared-prefix": Load(64, 16384, 128, 128),
    "hybrid": Load(64, 0, 2048, 128),
}
LLAMA_LOADS = [name for name in LOADS if name != "hybrid"]


def random_tokens(count: int) -> list[int]:
    return random.choices(range(3, VOCABULARY), k=count)


def run_once(engine: Any, prefix: list[int], load: Load) -> dict[str, float]:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": prefix + random_tokens(load.own_tokens)} for _ in range(load.requests)]
    options = SamplingParams(
        temperature=0, max_tokens=load.generated_tokens, ignore_eos=True, detokenize=False
    )
    start = time.perf_counter()
    answers = engine.generate(prompts, options, use_tqdm=False)
    seconds = time.perf_counter() - start
    times = [answer.metrics for answer in answers]
    gaps = [(each.last_token_ts - each.first_token_ts) / (load.generated_tokens - 1) for each in times]
    return {
        "seconds": seconds,
        "generated_tokens_per_second": load.requests * load.generated_tokens / seconds,
        "ms_to_first_token": 1000 * statistics.median(each.first_token_latency for each in times),
        "ms_between_tokens": 1000 * statistics.median(gaps),
    }


def measure(engine: Any, load: Load, repeats: int) -> dict[str, Any]:
    """Each figure's median. Own tokens are new in each run, so only shared ones hit the prefix cache."""
    prefix = random_tokens(load.shared_tokens)
    run_once(
        engine, prefix, load._replace(own_tokens=min(load.own_tokens, LONGEST_WARM_UP), generated_tokens=4)
    )
    results = [run_once(engine, prefix, load) for _ in range(repeats)]
    medians = {name: round(statistics.median(result[name] for result in results), 3) for name in results[0]}
    return medians | {"seconds_of_each": [round(result["seconds"], 3) for result in results]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("backend", help="such as ATTNGEN or FLASH_ATTN")
    add(
        "--loads",
        nargs="+",
        choices=LOADS,
        default=LLAMA_LOADS,
        help="default: all but hybrid, which runs alone",
    )
    add("--kv-cache-dtype", default="auto", help="as in vLLM, such as fp8")
    add("--additional-config", type=json.loads, default={}, metavar="JSON", help="as in vLLM")
    add("--cache-gib", type=int, default=40, help="the size of the KV cache (default: 40)")
    add("--repeats", type=int, default=3, help="of each load, after a run to warm up (default: 3)")
    add("--json", type=Path, metavar="FILE", help="store the measurements")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    is_hybrid = "hybrid" in arguments.loads
    if is_hybrid and len(set(arguments.loads)) > 1:
        parser.error("the load hybrid has a model of its own, so it runs alone")
    from vllm import LLM, SamplingParams

    # To measure memory, vLLM would compile the kernels of every option of sampling. The loads are greedy.
    SamplingParams.for_sampler_warmup = staticmethod(lambda: SamplingParams(temperature=0))
    random.seed(1)
    settings = {"attention_backend": arguments.backend, "kv_cache_dtype": arguments.kv_cache_dtype}
    settings |= {"additional_config": arguments.additional_config, "enable_prefix_caching": not is_hybrid}
    # With the cache's size given, the share only says how much memory must be free.
    memory = {"kv_cache_memory_bytes": arguments.cache_gib << 30, "gpu_memory_utilization": 0.8}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(QWEN_9B if is_hybrid else LLAMA_8B))
        engine = LLM(model, **ENGINE, **settings, **memory)
        results = []
        for name in arguments.loads:
            results.append({"load": name, **settings, **measure(engine, LOADS[name], arguments.repeats)})
            print(json.dumps(results[-1]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
