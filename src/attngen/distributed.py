"""Helix context parallelism: the ranks of a process group each cache a part of every sequence.

Pages go round the ranks: page n of a sequence is page n // ranks of rank n % ranks. Every rank gets all the
queries and attends to its own keys. The ranks then exchange their results, and each merges some of the heads.
"""

from attngen._layer.distributed import attend, local_lens, merge, shard

__all__ = ["attend", "local_lens", "merge", "shard"]
