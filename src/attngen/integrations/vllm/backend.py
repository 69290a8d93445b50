"""The class that vLLM knows as ATTNGEN."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from attngen.integrations.vllm.attention import Impl, has_no_cache
from attngen.integrations.vllm.common import CACHES
from attngen.integrations.vllm.latent import LatentBackend
from attngen.integrations.vllm.metadata import Builder
from attngen.integrations.vllm.sparse import SparseBackend
from attngen.integrations.vllm.support import DTYPES, Call, in_library
from attngen_vllm import NAME


class OrdinaryBackend(AttentionBackend):
    supported_kv_cache_dtypes = CACHES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_dtype(cls, dtype: torch.dtype) -> bool:
        return dtype in DTYPES and in_library(dtype=dtype)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return in_library(head_size=head_size)

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        # A model that is told no takes another back end. A missing kernel must stop the engine instead.
        Call(torch.get_default_dtype(), head_size, head_size_v).require(f"heads of {head_size}/{head_size_v}")
        return True

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        if kv_cache_dtype in (None, "auto"):
            return True
        return kv_cache_dtype in CACHES and in_library(paged=True, cache_format=kv_cache_dtype)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return in_library(paged=not has_no_cache(attn_type), causal=attn_type == AttentionType.DECODER)

    @classmethod
    def supports_non_causal(cls) -> bool:
        return in_library(causal=False)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return in_library(window=True)

    @classmethod
    def supports_sink(cls) -> bool:
        return in_library(sinks=True)

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return in_library(spans=True)

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return in_library(paged=True, scales_by_head=True)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return in_library(batch_invariant=True)

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        """Adds the library's own words, which say how to build what it lacks."""
        reasons: list[str] = super().validate_configuration(**asked)
        if asked["dtype"] not in DTYPES or asked["kv_cache_dtype"] not in (None, *CACHES):
            return reasons
        if asked["use_batch_invariant"] and not cls.supports_batch_invariance():
            return [*reasons, "attngen's batch invariance needs its kernels for Hopper"]
        call = Call(
            asked["dtype"],
            asked["head_size"],
            paged=not has_no_cache(asked["attn_type"]),
            cache_format=asked["kv_cache_dtype"],
            causal=asked["attn_type"] == AttentionType.DECODER and not asked["use_non_causal"],
            window=asked["has_sliding_window"],
            sinks=asked["has_sink"],
            spans=asked["use_mm_prefix"],
            batch_invariant=asked["use_batch_invariant"],
        )
        call.require("this model")
        return reasons


class Backend(OrdinaryBackend):
    """One name for three back ends.

    vLLM has a layer's configuration validated, and then at once asks for the name of the class to use.
    """

    _validated: type[AttentionBackend] = OrdinaryBackend

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        latent = SparseBackend if asked["use_sparse"] else LatentBackend
        Backend._validated = chosen = latent if asked["use_mla"] else OrdinaryBackend
        reasons: list[str] = chosen.validate_configuration(**asked)
        if (cache_format := asked["kv_cache_dtype"]) not in (None, *chosen.supported_kv_cache_dtypes):
            known = ", ".join(chosen.supported_kv_cache_dtypes)
            reasons.append(f"attngen has no cache format {cache_format}; choose one of {known}")
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        chosen, Backend._validated = Backend._validated, OrdinaryBackend
        return chosen.__module__, chosen.__qualname__
