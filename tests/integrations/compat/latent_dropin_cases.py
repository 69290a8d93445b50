"""Calls of the FlashMLA drop-in and of FlashAttention-3's `qv`, which any module of their names can run."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
from tests.support.latent_batches import Batch, attend, ints

from attngen.compat import flash_attn_interface, flash_mla


def _finite(batch):
    """The real libraries read, and give no weight to, slots that are not in use."""
    stored = batch.cache.view(torch.uint8)
    stored[(stored == 255).all(-1)] = 0
    return batch


def _by_flash_mla(results, sinks):
    """Sinks scale the output, and a row without keys has an LSE of +inf."""
    out, lse = (torch.stack(parts) for parts in zip(*results, strict=True))
    if sinks is not None:
        out = out * (lse - sinks).sigmoid().nan_to_num(0)[..., None].to(out.dtype)
    return out, lse.masked_fill(lse.isneginf(), math.inf)


def _sinks(heads, device):
    return torch.tensor([math.inf, -math.inf, *range(heads - 2)], device=device) / 8


@dataclass
class Dense:
    lengths: tuple[int, ...] = (1, 70, 0, 300)
    tokens: int = 2
    heads: int = 16
    kv_heads: int = 1
    causal: bool = True
    dtype: torch.dtype = torch.bfloat16

    def build(self, device):
        self.batch = _finite(Batch(self.lengths, device, self.dtype))
        self.cache = torch.cat([self.batch.cache * (1 - 2 * head) for head in range(self.kv_heads)], 2)
        self.q = self.batch.normal(len(self.lengths), self.tokens, self.heads, 576)

    def run(self, module=flash_mla):
        arguments = self.q, self.cache, *self.batch.paged[1:], 512, *module.get_mla_metadata()
        first, second = (module.flash_mla_with_kvcache(*arguments, causal=self.causal) for _ in range(2))
        assert all(map(torch.equal, first, second))
        return second

    def expected(self, dtype):
        def sequence(index):
            k = self.cache.flatten(0, 1)[self.batch.slots(index)].to(dtype)
            k = k.repeat_interleave(self.heads // self.kv_heads, 1)
            return attend(self.q[index].to(dtype), k, k[..., :512], 576**-0.5, self.causal)

        out, lse = _by_flash_mla(map(sequence, range(len(self.lengths))), None)
        return out, lse.transpose(1, 2)


@dataclass
class _Pool:
    batch: Batch
    indices: torch.Tensor
    counts: torch.Tensor | None  # along the first axis of `indices`

    @classmethod
    def random(cls, batch, shape, counted):
        indices = _finite(batch).slots(0).int()[torch.randint(batch.lengths[0], shape)]
        indices[torch.rand(shape) < 0.2], indices[1] = -1, -1
        counts = torch.randint(1, shape[-1] + 1, shape[:1]).to(indices)
        return cls(batch, indices, counts if counted else None)

    def rows(self, first, second):
        listed = self.indices[first, second, : None if self.counts is None else self.counts[first]]
        return self.batch.rows(listed[listed >= 0])


@dataclass
class SparseDecode:
    heads: int = 64
    counted: bool = False
    sinks: bool = False
    extra: bool = False

    def build(self, device):
        batches = [Batch((200,), device, cache_dtype=torch.uint8) for _ in range(1 + self.extra)]
        self.pools = [_Pool.random(batch, (3, 2, 128), self.counted) for batch in batches]
        self.q = batches[0].normal(3, 2, self.heads, 576)
        self.attn_sink = _sinks(self.heads, device) if self.sinks else None

    def run(self, module=flash_mla):
        main, extra = self.pools[0], self.pools[-1]
        options = {"indices": main.indices, "topk_length": main.counts, "attn_sink": self.attn_sink}
        if self.extra:
            options |= {"extra_k_cache": extra.batch.cache, "extra_indices_in_kvcache": extra.indices}
            options |= {"extra_topk_length": extra.counts}
        arguments = self.q, main.batch.cache.view(torch.float8_e4m3fn), None, None, 512
        return module.flash_mla_with_kvcache(
            *arguments, *module.get_mla_metadata(), 0.06, False, True, **options
        )

    def expected(self, dtype):
        def token(sequence, index):
            k = torch.cat([pool.rows(sequence, index) for pool in self.pools]).to(dtype)
            return attend(self.q[sequence, index, None].to(dtype), k, k[..., :512], 0.06)

        out, lse = _by_flash_mla((token(i, j) for i in range(3) for j in range(2)), self.attn_sink)
        return out.view(3, 2, self.heads, 512), lse.view(3, 2, self.heads).transpose(1, 2)


@dataclass
class SparsePrefill:
    heads: int = 64
    rope_dim: int = 64
    counted: bool = False
    sinks: bool = False

    def build(self, device):
        self.pool = _Pool.random(Batch((300,), device, rope_dim=self.rope_dim), (5, 1, 256), self.counted)
        self.q = self.pool.batch.normal(5, self.heads, 512 + self.rope_dim)
        self.attn_sink = _sinks(self.heads, device) if self.sinks else None

    def run(self, module=flash_mla):
        kv, pool = self.pool.batch.cache.flatten(0, 1), self.pool
        past_the_end = pool.indices.masked_fill(
            (pool.indices < 0) & (pool.indices.cumsum(-1) % 2 == 0), len(kv)
        )
        return module.flash_mla_sparse_fwd(self.q, kv, past_the_end, 0.06, 512, self.attn_sink, pool.counts)

    def expected(self, dtype):
        pairs = [(q[None].to(dtype), self.pool.rows(i, 0).to(dtype)) for i, q in enumerate(self.q)]
        out, lse = _by_flash_mla((attend(q, k, k[..., :512], 0.06) for q, k in pairs), self.attn_sink)
        scores = [torch.nn.functional.pad(0.06 * q[0] @ k[:, 0].T, (0, 1), value=-math.inf) for q, k in pairs]
        return out[:, 0], torch.stack([row.amax(-1) for row in scores]), lse[:, 0]


@dataclass
class Qv:
    function: str  # "func", "varlen_func" or "with_kvcache"
    causal: bool = True
    kv_heads: int = 1
    dim_v: int = 512
    paged: bool = False  # and its queries are ragged, as serving engines call it
    appends: bool = False  # after padding on the left

    def build(self, device):
        self.ragged = self.paged or self.function == "varlen_func"
        self.q_lens = (3, 1, 2) if self.ragged else (2, 2, 2)
        self.spans = [(0, 96)] * 3 if self.function == "func" else [(0, 70), (0, 1), (0, 33)]
        self.spans = [(5, 70), (0, 2), (31, 40)] if self.appends else self.spans
        self.q, self.qv = (
            torch.randn(6, 8, 64 + self.dim_v).to(device, torch.bfloat16).split([64, self.dim_v], -1)
        )
        self.rows = torch.randn(3, 96, self.kv_heads, self.dim_v + 64).to(self.q)

    def run(self, module=flash_attn_interface):
        device, ends = self.q.device, [end for _, end in self.spans]
        q, qv = (x if self.ragged else x.unflatten(0, (3, 2)) for x in (self.q, self.qv))
        options, rows = {"qv": qv, "causal": self.causal}, self.rows.clone()
        if self.ragged:
            options |= {"cu_seqlens_q": ints([0, *accumulate(self.q_lens)], device), "max_seqlen_q": 3}
        if self.function == "varlen_func":
            rows = torch.cat([sequence[:end] for sequence, end in zip(rows, ends, strict=True)])
            options |= {"cu_seqlens_k": ints([0, *accumulate(ends)], device), "max_seqlen_k": max(ends)}
        if self.function == "with_kvcache":
            options |= {"cache_seqlens": ints(ends, device) - 2 * self.appends, "return_softmax_lse": True}
        else:
            options["return_attn_probs"] = True
        if self.appends:
            new = torch.stack([sequence[end - 2 : end] for sequence, end in zip(rows, ends, strict=True)])
            for sequence, end in zip(rows, ends, strict=True):
                sequence[end - 2 :] = 0
            options |= {"k": new[..., self.dim_v :], "v": new[..., : self.dim_v]}
            options["cache_leftpad"] = ints([start for start, _ in self.spans], device)
        if self.paged:
            rows = rows.view(18, 16, *rows.shape[2:]).flip(0)
            options["page_table"] = ints(range(17, -1, -1), device).view(3, 6)
        v, k = rows.split([self.dim_v, 64], -1)
        return getattr(module, f"flash_attn_{self.function}")(q, k, v, **options)[:2]

    def expected(self, dtype):
        queries, results = torch.cat([self.qv, self.q], -1).to(dtype).split(self.q_lens), []
        for q, rows, span in zip(queries, self.rows.to(dtype), self.spans, strict=True):
            k = rows[slice(*span)].repeat_interleave(8 // self.kv_heads, 1)
            results.append(attend(q, k, k[..., : self.dim_v], q.shape[-1] ** -0.5, self.causal))
        out, lse = (
            torch.cat(parts) if self.ragged else torch.stack(parts) for parts in zip(*results, strict=True)
        )
        return out, lse.mT


FLASH_MLA = [
    Dense(),
    Dense(lengths=(700, 64), tokens=1, heads=128, causal=False, dtype=torch.float16),
    Dense(kv_heads=2),
    SparseDecode(),
    SparseDecode(heads=128, sinks=True),
    SparseDecode(counted=True, extra=True),
    SparsePrefill(),
    SparsePrefill(heads=128, counted=True, sinks=True),
    SparsePrefill(rope_dim=0),
]
QV = [
    Qv("func"),
    Qv("func", causal=False, kv_heads=2, dim_v=256),
    Qv("varlen_func"),
    Qv("with_kvcache"),
    Qv("with_kvcache", paged=True),
    Qv("with_kvcache", appends=True),
    Qv("with_kvcache", appends=True, dim_v=320),
]


def check(case, found):
    """The output is at most twice as far from float64 as plain PyTorch's."""
    (exact, *figures), (plain, *_) = case.expected(torch.float64), case.expected(case.q.dtype)
    allowed = 2 * (plain - exact).abs().max().item()
    torch.testing.assert_close(found[0].double(), exact, atol=allowed, rtol=torch.finfo(case.q.dtype).eps / 2)
    for figure, wanted in zip(found[1:], figures, strict=True):
        torch.testing.assert_close(figure, wanted.float(), atol=1e-3, rtol=0)
