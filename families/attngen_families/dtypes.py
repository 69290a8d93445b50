"""The dtypes that a tensor argument may be declared with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Dtype:
    in_c: str  # its attngen_dtype; empty for one that only the CPU path computes in
    in_torch: tuple[str, ...]  # the usual name first


@dataclass(frozen=True)
class Like:
    """The dtype of another argument."""

    name: str


Dtypes = tuple[Dtype | Like, ...]

FP16: Dtypes = (Dtype("ATTNGEN_FP16", ("float16",)),)
BF16: Dtypes = (Dtype("ATTNGEN_BF16", ("bfloat16",)),)
FP32: Dtypes = (Dtype("ATTNGEN_FP32", ("float32",)),)
FP8: Dtypes = (Dtype("ATTNGEN_FP8_E4M3", ("float8_e4m3fn",)),)
E5M2: Dtypes = (Dtype("ATTNGEN_FP8_E5M2", ("float8_e5m2",)),)
INT8: Dtypes = (Dtype("ATTNGEN_INT8", ("int8",)),)
INT32: Dtypes = (Dtype("ATTNGEN_INT32", ("int32",)),)
INT64: Dtypes = (Dtype("ATTNGEN_INT64", ("int64",)),)

# torch.uint8 stands for each of these, so an argument may take only one of them.
UINT8: Dtypes = (Dtype("ATTNGEN_UINT8", ("uint8",)),)
FLAGS: Dtypes = (Dtype("ATTNGEN_UINT8", ("uint8", "bool")),)
FP4: Dtypes = (Dtype("ATTNGEN_FP4_E2M1_X2", ("float4_e2m1fn_x2", "uint8")),)
FP8_BYTES: Dtypes = (Dtype("ATTNGEN_FP8_E4M3", ("float8_e4m3fn", "uint8")),)

CPU_FP32: Dtypes = (Dtype("", ("float32",)),)
CPU_FP64: Dtypes = (Dtype("", ("float64",)),)

ACTIVATIONS = FP16 + BF16 + CPU_FP32 + CPU_FP64
REAL = FP32 + BF16 + FP16 + CPU_FP64
INDEX = INT32 + INT64


def like(name: str) -> Dtypes:
    return (Like(name),)


def either(names: list[str]) -> str:
    """Such as "a, b or c"."""
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
