"""The library's operation that finds, and checks, the lengths of a prefill's cached prefixes."""

from typing import NamedTuple

from torch import Tensor

from attngen._core.old_operation import Operation
from attngen._families.mla.reference.prefix import Rounds, prefix_lens


class _Arguments(NamedTuple):
    """In the order of templates/binding/mla_cache.cpp."""

    kv_lens: Tensor
    cu_seqlens_q: Tensor | None
    latent: Tensor
    k: Tensor
    capacity: int
    max_prefix_tokens: int
    covered: int
    prefix_lens: Tensor


def measure_prefixes(
    kv_lens: Tensor, cu_seqlens_q: Tensor | None, latent: Tensor, k: Tensor, rounds: Rounds
) -> Tensor:
    """A sequence whose prefix is bad gets none, and NaN in the first of its new keys, `k`."""
    lengths = kv_lens.new_empty(kv_lens.shape)
    limits = rounds.capacity, rounds.bound, rounds.covered
    _PREFIX.run((kv_lens, cu_seqlens_q, latent.detach(), k.detach(), *limits, lengths))
    return lengths


def _on_cpu(arguments: _Arguments) -> None:
    kv_lens, offsets, _, k, capacity, bound, covered, lengths = arguments
    lengths.copy_(prefix_lens(kv_lens, offsets, k.shape[-3], capacity, bound, covered))


_PREFIX = Operation("mla_prefix", _Arguments, writes=("k", "prefix_lens"), on_cpu=_on_cpu)
