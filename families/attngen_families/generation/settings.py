"""The kinds of settings of sampling and decoding, which each row or request has a value of."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from attngen_families.dtypes import BF16, FP16, FP32, INT32, INT64
from attngen_families.parameters import In, Int, Number, Real

LOGITS = FP32 + FP16 + BF16
SMALLEST_FLOAT = 2.0**-126
LARGEST_FLOAT = (2 - 2.0**-23) * 2.0**127


class Setting(NamedTuple):
    dtype: str  # as torch names it
    off: float
    low: float
    high: float
    needs: str  # the range, in words

    def tensor(self, shape: str, doc: str = "", *, label: str = "") -> "SettingTensor":
        dtypes = {"float32": FP32, "int32": INT32, "int64": INT64}[self.dtype]
        doc = "; ".join(filter(None, [f"each is {self.needs}", doc]))
        return SettingTensor(shape, dtypes, doc, label=label, setting=self)

    def number(self, doc: str = "") -> Number:
        """One value for all rows."""
        if self.dtype == "int64":
            return Int(doc, c_type="uint64_t")
        kind = Real if self.dtype == "float32" else Int
        return kind(doc, least=self.low, most=self.high if self.high < LARGEST_FLOAT else None)


@dataclass(frozen=True, kw_only=True)
class SettingTensor(In):
    """The kernels check its values."""

    setting: Setting


FINITE = Setting("float32", 0.0, -LARGEST_FLOAT, LARGEST_FLOAT, "finite")
NOT_NEGATIVE = Setting("float32", 0.0, 0, LARGEST_FLOAT, "finite and at least 0")
FACTOR = Setting("float32", 1.0, SMALLEST_FLOAT, LARGEST_FLOAT, "finite and positive")
FRACTION = Setting("float32", 0.0, 0, 1, "from 0 to 1")
DECAY = Setting("float32", 1.0, SMALLEST_FLOAT, 1, "above 0 and at most 1")
COUNT = Setting("int32", 0, 0, math.inf, "at least 0")
TOKEN = Setting("int32", -1, -1, 2**31 - 1, "a token id")
BITS = Setting("int64", 0, -(2**63), 2**64 - 1, "an integer of 64 bits")
TEMPERATURE = NOT_NEGATIVE._replace(off=1.0)
TOP_P = FRACTION._replace(off=1.0)
