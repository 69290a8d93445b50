"""FP8 calls of the FlashAttention-3 drop-in: the 16-bit cases, with inputs that FP8 holds exactly."""

from dataclasses import dataclass

import torch
from tests.integrations.compat.flash_cases import AttentionCall, AttentionCase, CacheCall, CacheCase

FP8 = torch.float8_e4m3fn
_HEADS = ("q", "k", "v", "qkv", "k_cache", "v_cache")

_THIRD = {"version": 3, "queries": 200, "keys": 384, "dim": 128, "descales": True}
UNPAGED = [
    AttentionCase(**_THIRD),
    AttentionCase(**_THIRD, causal=True, softcap=15.0),
    AttentionCase(**_THIRD, ragged=True, seqused=True, causal=True),
    AttentionCase(version=3, queries=130, keys=130, packed="qkv", causal=True, descales=True),
    AttentionCase(version=3, queries=239, keys=100, dim=256),
    CacheCase(version=3, queries=3, keys=384, dim=128, descales=True, batch_idx=True, causal=True),
    CacheCase(version=3, queries=3, new_keys=3, keys=384, dim=128, descales=True, causal=True),
]
CASES = [
    *UNPAGED,
    AttentionCase(**_THIRD, ragged=True, page_size=16, window=(70, 0), sinks=True),
    CacheCase(version=3, queries=1, new_keys=1, page_size=16, rotary_dim=32, descales=True),
    CacheCase(version=3, queries=40, new_keys=30, ragged=True, rotary_dim=64, causal=True, leftpad=True),
]


class _Representable:
    is_fp8 = True

    def new_q(self, *leading):
        return super().new_q(*leading).to(FP8).bfloat16()

    def new_kv(self, *leading):
        return tuple(x.to(FP8).bfloat16() for x in super().new_kv(*leading))


class _AttentionCall(_Representable, AttentionCall):
    pass


class _CacheCall(_Representable, CacheCall):
    def _rotate(self, *arguments):
        return ([x.to(FP8).bfloat16() for x in side] for side in super()._rotate(*arguments))


@dataclass
class Fp8Call:
    case: AttentionCase | CacheCase
    device: torch.device | str

    def __post_init__(self):
        self.call = (_CacheCall if isinstance(self.case, CacheCase) else _AttentionCall)(
            self.case, self.device
        )
        self.call.keywords |= {name: x.to(FP8) for name, x in self.call.keywords.items() if name in _HEADS}

    def error(self, module=None):
        """Runs it, checks all but the output's values, and gives their relative error."""
        call, result = self.call, self.call.run(module)
        assert result[0].dtype == torch.bfloat16 and result[0].shape[:-1] == call.q.shape[:-1]
        out, lse = call.rows_in_use(result)
        torch.testing.assert_close(lse.double(), call.expected.lse, atol=2e-2, rtol=2e-3)
        for name, after in getattr(call, "caches_after", {}).items():
            assert torch.equal(call.keywords[name].bfloat16().flatten(0, 1), after), name
        return float((out.double() - call.expected.exact).norm() / call.expected.exact.norm())
