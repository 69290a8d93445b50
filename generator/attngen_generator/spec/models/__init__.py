"""Derives the smallest spec that serves some models, from their Transformers configs."""

from attngen_generator.spec.models.model import Model
from attngen_generator.spec.models.spec import needs_by_layer, read_model, spec_text, write_spec

__all__ = ["Model", "needs_by_layer", "read_model", "spec_text", "write_spec"]
