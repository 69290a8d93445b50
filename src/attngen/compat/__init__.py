"""Modules that stand in for other libraries' forward passes, with their names and conventions."""

from attngen.compat import flash_attn, flash_attn_interface, flash_mla

__all__ = ["flash_attn", "flash_attn_interface", "flash_mla"]
