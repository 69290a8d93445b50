"""The family in plain PyTorch."""
