"""The library's mla operation, which dense and sparse attention and the drop-ins share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import expect
from attngen._core.old_operation import Operation
from attngen._core.overlap import require_apart
from attngen._families.mla.reference import attend as reference

_WRITTEN = ("out", "lse", "stats")
_DENSE = ("page_table", "kv_lens", "causal", "schedule", "cu_seqlens_q", "max_seqlen_q")
_SPARSE = ("indices", "counts", "extra_cache", "extra_indices", "extra_counts")


class Arguments(NamedTuple):
    """In the order of templates/binding/mla.cpp. A call may leave out all that have defaults."""

    q: Tensor
    q_rope: Tensor | None  # the last channels of q, if they lie apart
    cache: Tensor
    cache_rope: Tensor | None  # likewise
    out: Tensor
    lse: Tensor | None
    stats: Tensor | None
    scale: float
    cache_scale: Tensor | None
    sinks: Tensor | None
    softmax_omits_sinks: bool
    page_table: Tensor | None
    kv_lens: Tensor | None
    causal: bool
    schedule: Tensor | None
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    indices: Tensor | None = None
    counts: Tensor | None = None
    extra_cache: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_counts: Tensor | None = None
    clears_out: bool = False  # in the ragged rows that belong to no request
    clears_softmax: bool = False  # likewise


_ABSENT: dict[str, Any] = (
    dict.fromkeys(Arguments._fields)
    | Arguments._field_defaults
    | {"softmax_omits_sinks": False, "causal": False}
)


def arguments_of(**given: Any) -> Arguments:
    """All that is not given is off."""
    return Arguments(**_ABSENT | given)


def run_each_kv_head(whole: Arguments) -> None:
    """A dense call on a cache whose heads, which must divide q's, each serve a group of those."""
    kv_heads = whole.cache.shape[-2]
    if kv_heads == 1:
        return MLA.run(whole)
    head_axes = {"q": -2, "q_rope": -2, "cache": -2, "cache_rope": -2, "out": -2, "lse": -1, "sinks": -1}
    given = {name: tensor for name in head_axes if (tensor := getattr(whole, name)) is not None}
    shares = {name: tensor.tensor_split(kv_heads, head_axes[name]) for name, tensor in given.items()}
    for kv_head in range(kv_heads):
        MLA.run(whole._replace(**{name: parts[kv_head] for name, parts in shares.items()}))


def keywords_of(arguments: Arguments, **changes: Any) -> dict[str, Any]:
    """The same call as the reference takes it."""
    q, cache = _joined(arguments.q, arguments.q_rope), _joined(arguments.cache, arguments.cache_rope)
    names = ("scale", "cache_scale", "sinks", "out", *(_DENSE if arguments.indices is None else _SPARSE))
    return {name: getattr(arguments, name) for name in names} | {
        "q": q,
        "cache": cache,
        "rope_dim": q.shape[-1] - arguments.out.shape[-1],
        "return_softmax": "lse" if arguments.stats is None else "stats",
        **changes,
    }


def _joined(latent: Tensor, rope: Tensor | None) -> Tensor:
    return latent if rope is None else torch.cat([latent, rope], -1)


def _on_cpu(arguments: Arguments) -> None:
    tensors = {name: value for name, value in arguments._asdict().items() if isinstance(value, Tensor)}
    for name in _WRITTEN:
        require_apart(name, tensors.pop(name, None), **tensors)
    attend = reference.decode if arguments.indices is None else reference.sparse
    sinks = None if arguments.softmax_omits_sinks else arguments.sinks
    expect("sinks", arguments.sinks, (torch.float32, torch.float64), arguments.q.shape[-2:-1])
    if arguments.clears_out:
        arguments.out.zero_()
    _, softmax = attend(**keywords_of(arguments, sinks=sinks))
    if arguments.softmax_omits_sinks and arguments.sinks is not None:
        lse = softmax if arguments.stats is None else softmax[..., 0] + softmax[..., 1].log()
        arguments.out.mul_((lse - arguments.sinks).sigmoid().masked_fill(lse == -torch.inf, 1)[..., None])
    for target in (arguments.lse, arguments.stats):
        if target is not None:
            target.copy_(softmax)


class _ScheduleArguments(NamedTuple):
    kv_lens: Tensor
    schedule: Tensor


MLA = Operation("mla", Arguments, writes=_WRITTEN, on_cpu=_on_cpu)
SCHEDULE = Operation(
    "mla_schedule",
    _ScheduleArguments,
    writes=("schedule",),
    on_cpu=lambda arguments: reference.schedule(arguments.kv_lens, out=arguments.schedule),
)
