"""Whether a configuration leaves the linear layers to attngen."""

import os
from typing import Any

from vllm.config.cache import QUANTIZED_MAMBA_SSM_DTYPES
from vllm.config.mamba import MambaBackendEnum

from attngen.integrations.vllm.common import is_wanted

SETTING = "attngen_linear"
HOW_TO_DECLINE = f"""--additional-config '{{"{SETTING}": false}}' keeps vLLM's kernels for linear layers."""
_OWN_KERNELS = (
    "gdn_prefill_backend",
    "kda_prefill_backend",
    "kda_decode_backend",
    "kda_spec_decode_backend",
    "kda_prefill_conv",
    "decode_backend",  # Kimi K3's kernels for a whole step
)


def reason_to_decline(config: Any) -> str | None:
    settings = config.additional_config if isinstance(config.additional_config, dict) else {}
    cache, mamba = config.cache_config, config.mamba_config
    reasons = {
        f"{SETTING} is false": not is_wanted(config, SETTING),
        "attngen has no states of 8 bits": cache.mamba_ssm_cache_dtype in QUANTIZED_MAMBA_SSM_DTYPES,
        "--use-replayssm has a cache that only they read": cache.use_replayssm or cache.use_kda_recoverssm,
        "attngen does not round states stochastically": mamba.enable_stochastic_rounding,
        "--mamba-backend names one": mamba.backend == MambaBackendEnum.FLASHINFER,
        "--mamba-prefill-backend names one": mamba.prefill_backend == MambaBackendEnum.FLASHINFER,
        "VLLM_GDN_DECODE_KERNEL names one": "VLLM_GDN_DECODE_KERNEL" in os.environ,
        **{f"{name} names one": settings.get(name, "auto") != "auto" for name in _OWN_KERNELS},
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
