"""Builds an attngen library from a spec. Its interface is the `gen-kernels` command."""

__all__: list[str] = []
