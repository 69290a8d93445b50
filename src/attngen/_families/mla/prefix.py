"""The library's operations that measure a prefill's cached prefixes, and join their rounds."""

from typing import Any

from torch import Tensor

from attngen._core.operation import Operator
from attngen._families.mla.reference.prefix import Rounds, accumulate, prefix_lens
from attngen_families.mla.mla_cache import MlaAccumulate, MlaPrefix


def measure_prefixes(
    kv_lens: Tensor, cu_seqlens_q: Tensor | None, latent: Tensor, k: Tensor, rounds: Rounds, lengths: Tensor
) -> None:
    """Fills `lengths`. A sequence whose prefix is bad gets none, and NaN in the first of its keys `k`."""
    tokens = {"kv_lens": kv_lens, "cu_seqlens_q": cu_seqlens_q, "latent": latent.detach(), "k": k.detach()}
    limits = {"capacity": rounds.capacity, "max_prefix_tokens": rounds.bound, "covered": rounds.covered}
    _PREFIX.run({**tokens, **limits, "prefix_lens": lengths})


def _on_cpu(**arguments: Any) -> None:
    call = MlaPrefix(**arguments)  # which prefill has checked
    limits = call.capacity, call.max_prefix_tokens, call.covered
    call.prefix_lens.copy_(prefix_lens(call.kv_lens, call.cu_seqlens_q, call.k.shape[-3], *limits))


_PREFIX = Operator(MlaPrefix, on_cpu=_on_cpu)
ACCUMULATE = Operator(MlaAccumulate, on_cpu=accumulate)
