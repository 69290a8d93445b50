"""The short way for usual calls: straight to the library, with no check in Python and no kernel of torch's.

The library refuses what needs padding or a copy, and what is wrong, before it writes anything. The caller
then takes the long way, which mends the tensors, or names the fault as FlashAttention's users know it.
Training takes the long way too.
"""

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _any_requires_grad
from torch.compiler import is_compiling

from attngen._core.arguments import Arguments
from attngen._core.errors import Reported
from attngen._families.attention.operation import ATTENTION
from attngen._families.attention.outputs import checked_output
from attngen._families.cache.append_kv import APPEND_KV
from attngen.compat._flash.options import FP8_KEYS, Options
from attngen.compat._flash.sequences import length_bound
from attngen.compat._flash.tensors import SIXTEEN_BITS, Result

_ALWAYS_NEW = frozenset(("lse", "kv_lens_out", "q_out"))
_ALL_NEW = _ALWAYS_NEW | {"out"}


def direct_sequences(
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    kv_lens: Tensor | None,
    pages: Tensor | None,
    options: Options,
) -> Arguments:
    """What `attend_directly` takes as `given`."""
    given: Arguments = {}
    if cu_seqlens_q is not None:
        given["cu_seqlens_q"], given["max_seqlen_q"] = cu_seqlens_q, length_bound(max_seqlen_q)
    if kv_lens is not None:
        given["kv_lens"] = kv_lens
    if pages is not None:
        given["page_table"] = pages
        if options.unsplit:
            given["batch_invariant"] = True
    return given


def attend_directly(
    q: Tensor, k: Tensor, v: Tensor, options: Options, given: Arguments, append: Arguments | None = None
) -> Result | None:
    """None if the call must take the long way, with nothing done.

    Args:
        q: The queries.
        k: The keys, or their cache.
        v: Likewise.
        options: The caller's.
        given: Lengths, offsets and pages, under the operation's names. It is used up.
        append: A call of append_kv to come first.
    """
    if (
        is_compiling()  # a graph is refused only when it runs
        or not type(q) is type(k) is type(v) is Tensor
        or not (q.is_cuda or q.is_cpu)
        or not options.qv is options.dynamic_causal is options.output_scale is None
        or options.shard is not None
        or options.dropout
        or (is_grad_enabled() and _any_requires_grad(q, k, v, options.sinks, options.alibi_slopes))
        or (options.return_lse and (options.version == 2 or q.ndim < 3 or not k.numel()))
    ):
        return None
    try:
        if k.dtype not in SIXTEEN_BITS and (append is not None or not _add_descales(q, k, options, given)):
            return None
        lse, out, new = None, options.out, _ALWAYS_NEW
        if out is None:
            out, new = checked_output(q, "v", v, None, None), _ALL_NEW
        given["q"], given["k"], given["v"], given["out"] = q, k, v, out
        options.declare(given)
        if options.return_lse:
            *batch, tokens, heads, _ = q.shape
            lse = q.new_empty(*batch, heads, tokens, dtype=torch.float32)
            given["lse"] = lse.mT
        if "cu_seqlens_q" in given:  # rows of no sequence must not keep old data
            given["clears_unused_out"], given["clears_unused_softmax"] = options.out is None, True
        if append is None:
            ATTENTION.run(given, None, None, new)
        else:
            ATTENTION.run_after(APPEND_KV, append, given, new)
    except (TypeError, ValueError) as error:
        if isinstance(error.__context__, Reported):  # a kernel's report, or what its handler made of it
            raise
        return None
    return out, lse


def _add_descales(q: Tensor, k: Tensor, options: Options, given: Arguments) -> bool:
    """False unless `k` is a paged FP8 cache."""
    lengths = given.get("kv_lens")
    is_paged = "page_table" in given and type(lengths) is Tensor and k.ndim == 4
    if not is_paged or k.dtype not in FP8_KEYS or options.version == 2:
        return False
    if options.descales is not None:
        given |= options.descales.of_fp8(q, k, given["kv_lens"].numel())
    return True
