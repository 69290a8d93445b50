"""attngen's operations in plain PyTorch: what CPU tensors run on, and what the kernels are checked against."""

__all__: list[str] = []
