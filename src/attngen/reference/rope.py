"""`attngen.rope.rotate` in plain PyTorch."""

from attngen._families.cache.reference.rotate import rotate

__all__ = ["rotate"]
