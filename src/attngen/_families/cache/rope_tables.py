"""Cosine and sine tables for rotary position embeddings.

Angles are computed in float64 and rounded once, so far positions are as exact as near ones.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

Table = tuple[Tensor, Tensor]
Device = torch.device | str | int | None


def plain(dim: int, length: int, *, base: float = 10_000.0, device: Device = None) -> Table:
    """Returns float32 (cos, sin), each [length, dim / 2], that rotate the first `dim` channels of a head."""
    return _table(_frequencies(dim, base), length, device)


def linear(dim: int, length: int, *, factor: float, base: float = 10_000.0, device: Device = None) -> Table:
    """Position interpolation: every frequency is divided by `factor`."""
    _require_positive(factor=factor)
    return _table(_frequencies(dim, base) / factor, length, device)


def proportional(
    dim: int,
    length: int,
    *,
    rotated_share: float,
    factor: float = 1.0,
    base: float = 10_000.0,
    device: Device = None,
) -> Table:
    """Gemma 4's global layers: all `dim` channels form pairs, and only the first share of the pairs turn.

    A smaller `dim` would pair other channels, and at other frequencies.
    """
    _require_positive(factor=factor)
    if not 0 <= rotated_share <= 1:
        raise ValueError(f"rotated_share is {rotated_share}, but must be from 0 to 1")
    frequencies = _frequencies(dim, base) / factor
    frequencies[int(rotated_share * dim) // 2 :] = 0
    return _table(frequencies, length, device)


def dynamic(
    dim: int,
    length: int,
    *,
    factor: float,
    original_length: int,
    base: float = 10_000.0,
    device: Device = None,
) -> Table:
    """Dynamic NTK scaling for a context of `length` tokens: past `original_length`, the base grows."""
    _require_positive(factor=factor, original_length=original_length, base=base)
    stretch = 1 + factor * max(length / original_length - 1, 0)
    if dim > 2:  # the first frequency is 1 whatever the base
        base *= stretch ** (dim / (dim - 2))
    return _table(_frequencies(dim, base), length, device)


def llama3(
    dim: int,
    length: int,
    *,
    factor: float,
    original_length: int,
    low_freq_factor: float = 1.0,
    high_freq_factor: float = 4.0,
    base: float = 10_000.0,
    device: Device = None,
) -> Table:
    """Llama 3.1's scaling: slow frequencies are divided by `factor`, fast ones are kept."""
    _require_positive(factor=factor, original_length=original_length, low_freq_factor=low_freq_factor)
    if not high_freq_factor >= low_freq_factor:
        raise ValueError(
            f"high_freq_factor is {high_freq_factor}, but must be at least low_freq_factor, {low_freq_factor}"
        )
    frequencies = _frequencies(dim, base)
    turns = frequencies * original_length / math.tau
    slowed = 1 - _ramp(turns, low_freq_factor, high_freq_factor)
    return _table(frequencies.lerp(frequencies / factor, slowed), length, device)


def yarn(
    dim: int,
    length: int,
    *,
    factor: float,
    original_length: int,
    beta_fast: float = 32.0,
    beta_slow: float = 1.0,
    truncate: bool = True,
    attention_factor: float | None = None,
    mscale: float | None = None,
    mscale_all_dim: float | None = None,
    base: float = 10_000.0,
    device: Device = None,
) -> Table:
    """YaRN. Both tables are multiplied by `attention_factor`, by default 1 + 0.1 ln(factor).

    `mscale` and `mscale_all_dim` together give DeepSeek's default instead.
    """
    _require_positive(
        factor=factor, original_length=original_length, beta_fast=beta_fast, beta_slow=beta_slow
    )
    frequencies = _frequencies(dim, base)
    if base <= 1:
        raise ValueError(f"base is {base}, but YaRN needs one above 1")

    def pair_turning(times: float) -> float:
        return dim / 2 * math.log(original_length / (times * math.tau), base)

    first, last = pair_turning(beta_fast), pair_turning(beta_slow)
    if truncate:
        first, last = math.floor(first), math.ceil(last)
    slowed = _ramp(_count(dim // 2), max(first, 0), min(last, dim - 1))
    magnitude = _yarn_magnitude(factor, attention_factor, mscale, mscale_all_dim)
    return _table(frequencies.lerp(frequencies / factor, slowed), length, device, magnitude)


def longrope(
    dim: int,
    length: int,
    *,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    factor: float,
    original_length: int,
    attention_factor: float | None = None,
    base: float = 10_000.0,
    device: Device = None,
) -> Table:
    """LongRoPE: each frequency has its own divisor, from `long_factor` if `length` exceeds `original_length`.

    `factor` is the model's longest context over `original_length`. It sets the default `attention_factor`,
    which multiplies both tables.
    """
    _require_positive(factor=factor)
    frequencies = _frequencies(dim, base)
    if original_length < 2:
        raise ValueError(f"original_length is {original_length}, but must be at least 2")
    for name, divisors in (("short_factor", short_factor), ("long_factor", long_factor)):
        if len(divisors) != dim // 2:
            raise ValueError(f"{name} has {len(divisors)} entries, but dim {dim} needs {dim // 2}")
        _require_positive(**{f"{name}[{index}]": divisor for index, divisor in enumerate(divisors)})
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(factor, 1), original_length))
    divisors = long_factor if length > original_length else short_factor
    return _table(frequencies / frequencies.new_tensor(divisors), length, device, attention_factor)


def _yarn_magnitude(
    factor: float, attention_factor: float | None, mscale: float | None, mscale_all_dim: float | None
) -> float:
    if (mscale is None) != (mscale_all_dim is None):
        raise ValueError("mscale and mscale_all_dim go together, but only one was given")
    growth = 0.1 * math.log(max(factor, 1))
    if mscale is None or mscale_all_dim is None:
        return 1 + growth if attention_factor is None else attention_factor
    if attention_factor is not None:
        raise ValueError("give attention_factor, or mscale with mscale_all_dim, but not both")
    return (1 + growth * mscale) / (1 + growth * mscale_all_dim)


def _count(stop: int) -> Tensor:
    return torch.arange(stop, dtype=torch.float64, device="cpu")


def _frequencies(dim: int, base: float) -> Tensor:
    if not isinstance(dim, int) or dim <= 0 or dim % 2:
        raise ValueError(f"dim is {dim!r}, but must be a positive even integer")
    _require_positive(base=base)
    return torch.pow(float(base), _count(dim // 2) * (-2 / dim))


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end`, and linear between."""
    if start == end:
        return (values > start).double()
    return ((values - start) / (end - start)).clamp(0, 1)


def _table(frequencies: Tensor, length: int, device: Device, magnitude: float = 1.0) -> Table:
    if not isinstance(length, int) or length <= 0:
        raise ValueError(f"length is {length!r}, but must be a positive integer")
    _require_positive(attention_factor=magnitude)
    angles = torch.outer(_count(length), frequencies)
    cos, sin = (
        torch.as_tensor(wave.mul_(magnitude).float(), device=device) for wave in (angles.cos(), angles.sin())
    )
    return cos, sin


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} is {value}, but must be positive and finite")
