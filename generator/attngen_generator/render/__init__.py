"""Writes a plan as a CMake project."""
