"""attngen inside other libraries. None of them is imported until its `register` is called."""

from attngen.integrations import diffusers, transformers

__all__ = ["diffusers", "transformers"]
