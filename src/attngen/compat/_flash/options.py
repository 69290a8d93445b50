"""Translates the options that FlashAttention's functions share, and refuses those that have no kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attngen._core.arguments import Arguments
from attngen._core.checks import require_tensor
from attngen._core.formats import FP8

NO_WINDOW = (-1, -1)
FP8_KEYS = (FP8, torch.float8_e5m2)

_USE_A_VARIANT = "Declare it as an expression in the spec, and pass that to attngen.attention as `variant`"
_USE_A_MASK = "Pass an attngen.Mask to attngen.attention"

# Keywords that ask for a feature without kernels unless they are None, and what to do instead.
_MISSING_FEATURES = {
    **dict.fromkeys(("score_mod", "mask_mod", "aux_tensors", "aux_tensor_leading_dims"), _USE_A_VARIANT),
    "block_sparse_tensors": _USE_A_MASK,
}

# These steer FlashAttention's scheduler, or ask for gradients that repeat, as attngen's always do.
_HINTS = ("deterministic", "pack_gqa", "scheduler_metadata", "sm_margin")


class Descales(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None

    def of_fp8(self, q: Tensor, k: Tensor, batch: int) -> dict[str, Any]:
        """As keywords of the operations. Those of 16-bit tensors are ignored, as in FlashAttention."""
        scales = {}
        for name, heads, given in zip("qkv", (q, k, k), self, strict=True):
            if given is None or heads.dtype not in FP8_KEYS:
                continue
            shape = batch, k.shape[-2]
            if not require_tensor(f"{name}_descale", given).ndim:
                given = given.expand(shape)
            if given.dtype != torch.float32 or given.shape != shape:
                raise ValueError(
                    f"{name}_descale must be float32 {list(shape)}, got {given.dtype} {list(given.shape)}"
                )
            scales[f"{name}_scale"] = given
        return scales


class Shard(NamedTuple):
    """Context parallelism: key j here is key j * ranks + rank of the whole sequence."""

    ranks: int
    rank: int
    total_lengths: Tensor


class Lists(NamedTuple):
    indices: Tensor | None
    counts: Tensor | None


@dataclass(slots=True)
class Options:
    version: int  # of FlashAttention, whose conventions the LSE follows
    scale: float | None
    causal: bool
    left: int | None
    right: int | None
    chunk_size: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    descales: Descales | None
    qv: Tensor | None
    unsplit: bool  # num_splits=1, by which serving engines ask for batch invariance
    return_lse: bool
    dropout: float | None
    # Only the engines' builds have these.
    out: Tensor | None = None
    sinks: Tensor | None = None
    output_scale: Tensor | None = None
    dynamic_causal: Tensor | None = None
    shard: Shard | None = None
    lists: Lists | None = None

    def is_local(self) -> bool:
        """Whether a window or chunks hide keys that a plain causal or full mask would not."""
        return self.left is not None or self.chunk_size is not None or bool(self.right and not self.causal)

    def declare(self, given: Arguments) -> None:
        """Adds those that the attention operation takes as they are. Passing even None on costs time."""
        if self.causal:
            given["causal"] = True
        if self.scale is not None:
            given["scale"] = self.scale
        if self.left is not None or self.right is not None:
            given["window_left"], given["window_right"] = self.left, self.right
        if self.chunk_size is not None:
            given["chunk_size"] = self.chunk_size
        if self.softcap is not None:
            given["softcap"] = self.softcap
        if self.alibi_slopes is not None:
            given["alibi_slopes"] = self.alibi_slopes
        if self.sinks is not None:
            given["sinks"] = self.sinks


def read_options(
    version: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float | None,
    return_lse: bool,
    extras: dict[str, Any],
    *,
    dropout_p: float | None = 0,
    attention_chunk: int | None = 0,
    alibi_slopes: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    qv: Tensor | None = None,
    num_splits: int = 0,
) -> Options:
    """Takes a function's own options, and in `extras` the keywords that its original lacks."""
    left, right = (None, None) if window_size is NO_WINDOW else _window_sides(window_size)
    options = Options(
        version,
        softmax_scale,
        causal if type(causal) is bool else _flag(causal),
        left,
        right,
        None if attention_chunk is None or attention_chunk <= 0 else int(attention_chunk),
        None if softcap is None or softcap <= 0 else softcap,
        alibi_slopes,
        None if q_descale is k_descale is v_descale is None else Descales(q_descale, k_descale, v_descale),
        qv,
        num_splits == 1,
        bool(return_lse),
        dropout_p,
    )
    if extras:
        _add_extras(options, **extras)
    return options


def _add_extras(
    options: Options,
    /,
    *,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    fa_version: int | None = None,
    ver: int | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    dropout_p: float | None = 0,
    attention_chunk: int | None = 0,
    alibi_slopes: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    qv: Tensor | None = None,
    q_v: Tensor | None = None,
    num_splits: int | None = None,
    output_scale: Tensor | None = None,
    dynamic_causal: Tensor | None = None,
    cp_world_size: int | None = 1,
    cp_rank: int | None = 0,
    cp_tot_seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    **others: Any,
) -> None:
    """vLLM and SGLang call some options by different names, and give either version the other's."""
    if dropout_p:
        options.dropout = dropout_p
    for name, value in others.items():
        if value is not None and name not in _HINTS:
            _refuse_keyword(name)
    if (version := either("fa_version", fa_version, "ver", ver)) is not None:
        if version not in (2, 3, 4):
            raise ValueError(f"fa_version (or ver) must be 2, 3 or 4, got {version!r}")
        options.version = version
    if (sinks := either("sinks", sinks, "s_aux", s_aux)) is not None:
        options.sinks = require_tensor("sinks", sinks).float()
    if attention_chunk is not None and attention_chunk > 0:
        options.chunk_size = int(attention_chunk)
    if alibi_slopes is not None:
        options.alibi_slopes = alibi_slopes
    if num_splits is not None:
        options.unsplit = num_splits == 1
    if return_softmax_lse:
        options.return_lse = True
    if options.descales is None and not q_descale is k_descale is v_descale is None:
        options.descales = Descales(q_descale, k_descale, v_descale)
    if qv is not None or q_v is not None:
        options.qv = either("qv", options.qv if qv is None else qv, "q_v", q_v)
    options.out, options.output_scale, options.dynamic_causal = out, output_scale, dynamic_causal
    if cp_rank or cp_world_size not in (None, 1):
        options.shard = _shard(
            options, 1 if cp_world_size is None else cp_world_size, cp_rank, cp_tot_seqused_k
        )
    if gather_kv_indices is not None or gather_kv_valid_length is not None:
        if options.qv is None or options.shard is not None:
            raise NotImplementedError("gather_kv_indices needs q_v, and excludes cp_world_size")
        options.lists = Lists(gather_kv_indices, gather_kv_valid_length)


def _shard(options: Options, ranks: int, rank: int | None, total_lengths: Tensor | None) -> Shard | None:
    """None if the mask does not depend on where a key stands among all ranks' keys."""
    if not 0 <= (rank := rank or 0) < ranks:
        raise ValueError(f"cp_rank must be from 0 to below cp_world_size, {ranks}, got {rank}")
    if ranks == 1:
        return None
    if options.is_local() or options.alibi_slopes is not None or options.dynamic_causal is not None:
        raise NotImplementedError(
            "cp_world_size excludes window_size, attention_chunk, alibi_slopes and dynamic_causal"
        )
    if not options.causal and options.right is None:
        return None
    return Shard(ranks, rank, require_tensor("cp_tot_seqused_k", total_lengths))


def _flag(causal: Any) -> bool:
    if isinstance(causal, Tensor) and causal.ndim:
        raise TypeError(
            "causal must be a bool, got a tensor. Give a flag for each sequence as dynamic_causal"
        )
    return bool(causal)


def _refuse_keyword(name: str) -> NoReturn:
    if name in _MISSING_FEATURES:
        raise NotImplementedError(f"attngen has no kernel for {name}. {_MISSING_FEATURES[name]}")
    raise TypeError(f"unexpected keyword argument {name!r}")


def check_dtype(name: str, dtype: torch.dtype, version: int) -> None:
    if dtype == torch.float8_e5m2 and name == "q":
        raise NotImplementedError(f"q must be float8_e4m3fn if it is FP8, got {dtype}")
    if dtype == torch.int8 or (dtype in FP8_KEYS and version == 2):
        allowed = "as FlashAttention-2 takes no FP8" if version == 2 else "or float8_e4m3fn"
        raise NotImplementedError(f"{name} must be float16 or bfloat16, {allowed}, got {dtype}")


def either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise ValueError(f"{name} and {other_name} are one option, got both")
    return other if value is None else value


def _window_sides(window_size: Any) -> tuple[int | None, int | None]:
    if window_size is None:
        return None, None
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    if not hasattr(sides, "__len__") or len(sides) != 2:
        raise ValueError(f"window_size must be a pair (left, right), got {window_size!r}")
    return _side(sides[0]), _side(sides[1])


def _side(keys: Any) -> int | None:
    if keys is None or keys < 0:
        return None
    return keys if isinstance(keys, int) else int(keys)
