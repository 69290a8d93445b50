"""The library's mla operation, which dense and sparse attention and the drop-ins share."""

from attngen._core.arguments import Arguments
from attngen._core.operation import Operator
from attngen._families.mla.reference import attend as reference
from attngen_families.mla.mla import Mla, MlaSchedule

MLA = Operator(Mla, on_cpu=reference.attend)
SCHEDULE = Operator(MlaSchedule, on_cpu=lambda kv_lens, schedule: reference.schedule(kv_lens, out=schedule))

_HEAD_AXES = {"q": -2, "q_rope": -2, "cache": -2, "cache_rope": -2, "out": -2, "lse": -1, "sinks": -1}


def run_each_kv_head(whole: Arguments) -> None:
    """A dense call on a cache whose heads, which must divide q's, each serve a group of those."""
    kv_heads = whole["cache"].shape[-2]
    if kv_heads == 1:
        return MLA.run(whole)
    given = {name: tensor for name in _HEAD_AXES if (tensor := whole.get(name)) is not None}
    shares = {name: tensor.tensor_split(kv_heads, _HEAD_AXES[name]) for name, tensor in given.items()}
    for kv_head in range(kv_heads):
        MLA.run(whole | {name: parts[kv_head] for name, parts in shares.items()})
