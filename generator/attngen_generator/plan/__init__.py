"""Decides which kernels a spec calls for."""
