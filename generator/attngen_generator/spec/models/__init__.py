"""Derives the smallest spec that serves some models, from their Transformers configs."""

from attngen_generator.spec.models.spec import needs_by_layer, spec_text, write_spec

__all__ = ["needs_by_layer", "spec_text", "write_spec"]
