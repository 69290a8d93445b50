"""What the back end's parts share: the device, the cache formats and the steps to plan for."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import max_decode_query_len

from attngen.integrations._serving.planning import blank

FP8 = torch.float8_e4m3fn
SCALED_CACHES = ("fp8", "fp8_e4m3")
PACKED_CACHE = "fp8_ds_mla"
CACHES = ["auto", "float16", "bfloat16", *SCALED_CACHES]
# How vLLM cuts a prompt depends on its load, so a token's bits must not depend on which kernel it gets. With
# this back end, the prefill kernel answers every call.
INVARIANT = {"batch_invariant": True, "backend": "hopper"}

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.attngen")


def engine_device() -> torch.device:
    return torch.device(current_platform.device_type)


def stored_dtype(cache_format: str | None, dtype: torch.dtype) -> torch.dtype:
    if cache_format in (None, "auto"):
        return dtype
    if cache_format in SCALED_CACHES:
        return FP8
    stored: torch.dtype = torch.uint8 if cache_format == PACKED_CACHE else getattr(torch, str(cache_format))
    return stored


def layers_named(names: list[str], config: Any) -> list[Any]:
    return [config.compilation_config.static_forward_context[name] for name in names]


class Step(NamedTuple):
    """A batch without memory."""

    tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


def extreme_steps(config: Any, block_size: int) -> list[Step]:
    """The smallest and largest batches of decodes, drafts and prompts."""
    most_tokens = config.scheduler_config.max_num_batched_tokens
    blocks = -(-config.model_config.max_model_len // block_size)
    steps = []
    for requests in {1, config.scheduler_config.max_num_seqs}:
        for length in {1, max_decode_query_len(config), most_tokens}:
            tokens = min(requests * length, most_tokens)
            indices = blank(requests + 1), blank(requests), blank(requests, blocks)
            steps.append(Step(tokens, length, *indices, blank(tokens, dtype=torch.int64)))
    return steps
