"""Compiles that project into an output folder."""
