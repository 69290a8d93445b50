"""The back end ATTNGEN of vLLM, which imports this package when that name is chosen."""

from attngen.integrations._serving.interface import fitting
from attngen_vllm import TESTED_WITH

with fitting("vllm", TESTED_WITH):
    from attngen.integrations.vllm import interface

    interface.check()

    from attngen.integrations.vllm.backend import Backend
    from attngen.integrations.vllm.latent import LatentPrefill
    from attngen.integrations.vllm.vision import serve_vision_encoders

__all__ = ["Backend", "LatentPrefill", "serve_vision_encoders"]
