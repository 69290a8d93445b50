"""Which tokens the Sage quantiser converts, by the rules of attention's lengths and offsets."""

from typing import NamedTuple

import torch
from torch import Tensor

from attngen._core.ragged_rows import bad_offsets
from attngen_families.attention.sage_quantize import SageQuantize


class Usage(NamedTuple):
    """For each token of q or k, in its leading shape."""

    used: Tensor  # bool
    sequences: Tensor
    firsts: Tensor  # in a ragged tensor, its sequence's first row; its own if it has no sequence


def usage(call: SageQuantize) -> tuple[Usage, Usage]:
    """Of the queries and of the keys. Refuses bad values, but for the keys of a request without queries."""
    queries, complaints = _usage(call, call.q, "cu_seqlens_q", "q_lens", None)
    for complaint in complaints.values():
        raise ValueError(complaint)
    keys, complaints = _usage(call, call.k, "cu_seqlens_k", "kv_lens", call.kv_starts)
    for sequence, complaint in complaints.items():
        is_padding = call.kv_lens is not None and call.kv_lens[sequence] <= 0
        if not is_padding and (queries.sequences[queries.used] == sequence).any():
            raise ValueError(complaint)
    return queries, keys


def _usage(
    call: SageQuantize, x: Tensor, offsets_name: str, lengths_name: str, starts: Tensor | None
) -> tuple[Usage, dict[int, str]]:
    """With what is wrong, by sequence. Those sequences have no token in use."""
    offsets, lengths, tokens = getattr(call, offsets_name), getattr(call, lengths_name), x.shape[-3]
    complaints = {} if offsets is None else bad_offsets(offsets_name, offsets, tokens)
    bounds = [tokens * i for i in range(call.size.batch + 1)] if offsets is None else offsets.tolist()
    firsts = torch.arange(x.shape[:-2].numel(), device=x.device)
    owners = torch.full_like(firsts, -1)
    for sequence in sorted(set(range(call.size.batch)) - set(complaints)):
        first, room = bounds[sequence], max(bounds[sequence + 1] - bounds[sequence], 0)
        firsts[first : first + room] = first
        start = 0 if starts is None else int(starts[sequence])
        length = room if lengths is None else int(lengths[sequence])
        if length <= 0:
            continue
        if not 0 <= start <= room:
            complaints[sequence] = f"kv_starts[{sequence}] is {start}, but needs to be in [0, {room}]"
        elif lengths is not None and length > room - start:
            complaints[sequence] = (
                f"{lengths_name}[{sequence}] is {length}, but needs to be at most {room - start}"
            )
        else:
            owners[first + start : first + min(start + length, room)] = sequence
    owners = owners.view(x.shape[:-2])
    return Usage(owners >= 0, owners.clamp(min=0), firsts.view(x.shape[:-2])), complaints
