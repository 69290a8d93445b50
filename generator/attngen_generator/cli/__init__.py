"""The gen-kernels command."""
