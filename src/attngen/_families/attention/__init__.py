"""Attention over ordinary heads: prefill, paged decode, merging, and Sage's quantiser."""
