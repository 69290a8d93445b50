"""attngen inside other libraries. None of them is imported until its `register` is called."""

from attngen.integrations import transformers

__all__ = ["transformers"]
