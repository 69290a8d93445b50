"""Translates the options that FlashAttention's functions share, and refuses those that have no kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.checks import require_tensor
from attngen._core.formats import FP8

# Features without kernels, by the value that turns each off. To add one, make it a parameter of read_options.
_MISSING_FEATURES = {
    "dropout_p": 0,
    # vLLM and SGLang
    "cp_world_size": 1,
    "cp_rank": 0,
    "cp_tot_seqused_k": None,
    "dynamic_causal": None,
    "output_scale": None,
    "score_mod": None,
    "mask_mod": None,
    "aux_tensors": None,
}

# These steer FlashAttention's scheduler or its backward pass.
_HINTS = ("deterministic", "pack_gqa", "scheduler_metadata", "sm_margin")


class Descales(NamedTuple):
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None

    def of_fp8(self, q: Tensor, k: Tensor, batch: int) -> dict[str, Any]:
        """As keywords of the operations. Those of 16-bit tensors are ignored, as in FlashAttention."""
        scales = {}
        for name, heads, given in zip("qkv", (q, k, k), self, strict=True):
            if heads.dtype != FP8 or given is None:
                continue
            shape = batch, k.shape[-2]
            if require_tensor(f"{name}_descale", given).dtype != torch.float32 or given.shape != shape:
                raise ValueError(
                    f"{name}_descale must be float32 {list(shape)}, got {given.dtype} {list(given.shape)}"
                )
            scales[f"{name}_scale"] = given
        return scales


class Options(NamedTuple):
    version: int  # of FlashAttention, whose conventions the LSE follows
    scale: float | None
    causal: bool
    left: int | None
    right: int | None
    chunk_size: int | None
    softcap: float | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None
    descales: Descales | None
    qv: Tensor | None
    unsplit: bool  # num_splits=1, by which serving engines ask for batch invariance
    return_lse: bool
    out: Tensor | None

    @property
    def window(self) -> tuple[int | None, int | None] | None:
        return None if self.left is None and self.right is None else (self.left, self.right)


def read_options(
    version: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float | None,
    return_lse: bool,
    /,
    *,
    attention_chunk: int | None = 0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    qv: Tensor | None = None,
    q_v: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    fa_version: int | None = None,
    ver: int | None = None,
    **others: Any,
) -> Options:
    """Takes a function's own options and its extras, which is why some have two names."""
    _refuse_missing_features(others)
    if (asked := _either("fa_version", fa_version, "ver", ver)) is not None:
        if asked not in (2, 3):
            raise ValueError(f"fa_version (or ver) must be 2 or 3, got {asked!r}")
        version = asked
    sinks = _either("sinks", sinks, "s_aux", s_aux)
    left, right = _window_sides(window_size)
    has_descales = q_descale is not None or k_descale is not None or v_descale is not None
    return Options(
        version,
        softmax_scale,
        bool(causal),
        left,
        right,
        None if attention_chunk is None or attention_chunk <= 0 else int(attention_chunk),
        None if softcap is None or softcap <= 0 else softcap,
        alibi_slopes,
        sinks.float() if isinstance(sinks, Tensor) else sinks,
        Descales(q_descale, k_descale, v_descale) if has_descales else None,
        _either("qv", qv, "q_v", q_v),
        num_splits == 1,
        bool(return_lse or return_softmax_lse),
        out,
    )


def _refuse_missing_features(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _HINTS:
            continue
        if name not in _MISSING_FEATURES:
            raise TypeError(f"unexpected keyword argument {name!r}")
        off = _MISSING_FEATURES[name]
        if value is not None and (off is None or value != off):
            raise NotImplementedError(f"attngen has no kernel for {name}, which must be {off}")


def check_dtype(name: str, dtype: torch.dtype, version: int) -> None:
    if dtype == torch.float8_e5m2:
        raise NotImplementedError(f"{name} must be float8_e4m3fn if it is FP8, got {dtype}")
    if dtype == torch.int8 or (dtype == torch.float8_e4m3fn and version == 2):
        allowed = "or float8_e4m3fn" if version == 3 else "as only FlashAttention-3 takes FP8"
        raise NotImplementedError(f"{name} must be float16 or bfloat16, {allowed}, got {dtype}")


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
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
