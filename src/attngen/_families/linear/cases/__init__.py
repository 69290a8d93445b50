"""The calls on which `gen-kernels verify` compares each kernel with the reference."""
