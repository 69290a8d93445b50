"""The softmax scale, which has no default in MLA and reaches the kernels as a float32."""

_SMALLEST, _LARGEST = 2.0**-150, 2.0**128 - 2.0**103  # these round to 0 and to infinity


def check_scale(scale: float) -> None:
    if not isinstance(scale, int | float) or isinstance(scale, bool):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if not _SMALLEST < scale < _LARGEST:
        raise ValueError(f"scale must be positive and finite in float32, got {scale}")
