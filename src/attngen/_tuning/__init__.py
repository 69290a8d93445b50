"""Runs and times the candidates of gen-kernels tune."""
