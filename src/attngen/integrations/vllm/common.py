"""What the back end's parts share: the device and the cache formats."""

from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

FP8 = torch.float8_e4m3fn
SCALED_CACHES = {"fp8": FP8, "fp8_e4m3": FP8, "fp8_e5m2": torch.float8_e5m2}
PACKED_CACHE = "fp8_ds_mla"
CACHES = ["auto", "float16", "bfloat16", *SCALED_CACHES]

# vLLM prints only the loggers below its own.
logger = init_logger("vllm.attngen")


def engine_device() -> torch.device:
    return torch.device(current_platform.device_type)


def stored_dtype(cache_format: str | None, dtype: torch.dtype) -> torch.dtype:
    if cache_format in (None, "auto"):
        return dtype
    if cache_format in SCALED_CACHES:
        return SCALED_CACHES[cache_format]
    stored: torch.dtype = torch.uint8 if cache_format == PACKED_CACHE else getattr(torch, str(cache_format))
    return stored


def is_wanted(config: Any, setting: str) -> bool:
    """Of a part that `--additional-config` may turn off."""
    settings = config.additional_config if isinstance(config.additional_config, dict) else {}
    if not isinstance(value := settings.get(setting, True), bool):
        raise ValueError(f"{setting} must be true or false, got {value!r}")
    return value


def layers_named(names: list[str], config: Any) -> list[Any]:
    return [config.compilation_config.static_forward_context[name] for name in names]
