"""Pooling groups of tokens into the rows of a compressed cache."""
