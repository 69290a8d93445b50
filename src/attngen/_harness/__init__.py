"""The processes in which `gen-kernels verify` and `gen-kernels tune` run kernels."""
