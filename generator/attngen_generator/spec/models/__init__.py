"""Derives the smallest spec that serves some models, from their Transformers configs."""

from attngen_generator.spec.models.spec import spec_text, write_spec

__all__ = ["spec_text", "write_spec"]
