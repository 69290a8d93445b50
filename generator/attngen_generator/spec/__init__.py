"""Reads specs, model configs and tuning tables."""
