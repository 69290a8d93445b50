"""Batches for the MLA tests, and an oracle that shares no code with attngen."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch

from attngen import mla

FP8 = torch.float8_e4m3fn


def ints(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32).to(device, non_blocking=True)


def attend(q, k, v, scale, causal=False, sinks=None, softcap=None):
    """The output and LSE of one sequence, `[tokens, heads, dim]` each. One head of k and v serves all."""
    k, v = (x.expand(-1, q.shape[1], -1) for x in (k, v))
    scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).double()
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if causal:
        scores += scores.new_full(scores.shape[1:], -math.inf).triu(len(k) - len(q) + 1)
    lse = scores.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double()[:, None])
    weights = (scores - lse[..., None]).exp().nan_to_num(0).to(v.dtype)
    return torch.einsum("hqk,khd->qhd", weights, v), lse.T


def real_rows(stored, scale=None):
    """A cache's rows in float64, by the documented layouts."""
    if stored.dtype != torch.uint8:
        return stored.double() * (1 if scale is None else scale.double())
    codes, scales, k_pe = (part.contiguous() for part in stored.split([512, 16, 128], -1))
    latent = codes.view(FP8).double().unflatten(-1, (4, 128)) * scales.view(torch.float32)[..., None]
    return torch.cat([latent.flatten(-2), k_pe.view(torch.bfloat16).double()], -1)


def assert_accurate(found, exact, plain):
    """At most twice the error of plain PyTorch, and the result's own rounding."""
    allowed = 2 * (plain.double() - exact).abs().max() + exact.abs() * torch.finfo(found.dtype).eps / 2
    error = (found.double() - exact).abs()
    assert (error <= allowed).all(), f"off by {error.max():.3g}, where {allowed.min():.3g} is allowed"


@dataclass
class Batch:
    """Sequences in shuffled pages, written by `mla.append`. All other bytes of the cache are NaN."""

    lengths: tuple[int, ...]
    device: object = "cpu"
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    latent_dim: int = 512
    rope_dim: int = 64
    page_size: int = 64
    spare: int = 0  # further tokens that each sequence has pages for

    def __post_init__(self):
        batch, pages = len(self.lengths), (max(self.lengths) + self.spare) // self.page_size + 1
        self.width, self.cache_dtype = self.latent_dim + self.rope_dim, self.cache_dtype or self.dtype
        row_bytes = 656 if self.cache_dtype == torch.uint8 else self.width * self.cache_dtype.itemsize
        memory = torch.full(
            (batch * pages, self.page_size, 1, row_bytes), 255, dtype=torch.uint8, device=self.device
        )
        self.cache = memory.view(self.cache_dtype)
        self.cache_scale = torch.tensor([0.02], device=self.device) if self.cache_dtype == FP8 else None
        self.page_table = torch.randperm(batch * pages).view(batch, pages).int().to(self.device)
        self.kv_lens = ints(self.lengths, self.device)
        offsets = ints([0, *accumulate(self.lengths)], self.device)
        latent, k_pe = self.new_tokens(sum(self.lengths))
        mla.append(latent, k_pe, *self.paged, cu_seqlens_q=offsets, cache_scale=self.cache_scale)

    @property
    def paged(self):
        return self.cache, self.page_table, self.kv_lens

    def share_prefixes(self, groups, prefixes):
        """Gives each sequence the first pages of its group's first. Returns their `shared_prefixes`."""
        for sequence, group in enumerate(groups):
            pages = prefixes[group] // self.page_size if group >= 0 else 0
            self.page_table[sequence, :pages] = self.page_table[groups.index(group), :pages]
        return ints([(group, prefixes[group] if group >= 0 else 0) for group in groups], self.device)

    def normal(self, *shape):
        return torch.randn(shape, device=self.device).to(self.dtype)

    def new_tokens(self, *shape):
        return self.normal(*shape, self.latent_dim), self.normal(
            *shape, self.rope_dim
        ) if self.rope_dim else None

    def slots(self, sequence):
        tokens = torch.arange(int(self.kv_lens[sequence]), device=self.device)
        return self.page_table[sequence, tokens // self.page_size] * self.page_size + tokens % self.page_size

    def rows(self, slots):
        """`[len(slots), 1, width]`, in float64."""
        stored = self.cache.view(torch.uint8).flatten(0, 1)[slots].view(self.cache_dtype)
        return real_rows(stored, self.cache_scale)

    def check(self, found, queries, keys, scale, **options):
        """`found` is a result with its LSE, and `keys` the rows of each of `queries`."""

        def attend_all(dtype):
            pairs = ((q.to(dtype), rows.to(dtype)) for q, rows in zip(queries, keys, strict=True))
            results = [attend(q, k, k[..., : self.latent_dim], scale, **options) for q, k in pairs]
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

        (exact, lse), (plain, _) = attend_all(torch.float64), attend_all(self.dtype)
        assert_accurate(found[0].reshape(exact.shape), exact, plain)
        torch.testing.assert_close(found[1].reshape(lse.shape).double(), lse, atol=5e-3, rtol=0)

    def check_decode(self, found, q, scale, **options):
        self.check(found, q, [self.rows(self.slots(i)) for i in range(len(q))], scale, **options)


@dataclass
class Prompts:
    """New tokens after the sequences of a batch."""

    prefixes: Batch
    lengths: tuple[int, ...]
    heads: int = 4
    own_dim: int = 128
    ragged: bool = True

    def __post_init__(self):
        batch = self.prefixes
        shape = (sum(self.lengths),) if self.ragged else (len(self.lengths), self.lengths[0])
        self.q = batch.normal(*shape, self.heads, self.own_dim + batch.rope_dim)
        self.latent, self.k_pe = batch.new_tokens(*shape)
        self.weight = batch.normal(2 * self.heads * self.own_dim, batch.latent_dim) * batch.latent_dim**-0.5
        self.options = {
            "scale": 1.5 * self.q.shape[-1] ** -0.5,
            "cache": batch.cache,
            "page_table": batch.page_table,
            "kv_lens": batch.kv_lens + ints(self.lengths, batch.device),
            "cache_scale": batch.cache_scale,
            "max_prefix_tokens": sum(batch.lengths),
        }
        if self.ragged:
            self.options["cu_seqlens_q"] = ints([0, *accumulate(self.lengths)], batch.device)
            self.options["max_seqlen_q"] = max(self.lengths)

    def run(self, prefill=mla.prefill, **changes):
        tensors = {"q": self.q, "latent": self.latent, "k_pe": self.k_pe, "up_projection": self.weight}
        return prefill(**tensors | self.options | changes)

    def expected(self, dtype):
        batch, results = self.prefixes, []
        rows = self.latent if self.k_pe is None else torch.cat([self.latent, self.k_pe], -1)
        pairs = zip(
            self.q.flatten(0, -3).split(self.lengths), rows.flatten(0, -2).split(self.lengths), strict=True
        )
        for sequence, (q, new) in enumerate(pairs):
            rows = torch.cat([batch.rows(batch.slots(sequence))[:, 0].to(dtype), new.to(dtype)])
            latent, k_pe = rows.split([batch.latent_dim, batch.rope_dim], -1)
            own, v = (latent @ self.weight.to(dtype).T).unflatten(1, (self.heads, -1)).chunk(2, -1)
            k = torch.cat([own, k_pe[:, None].expand(-1, self.heads, -1)], -1)
            scale, softcap = self.options["scale"], self.options.get("softcap")
            results.append(attend(q.to(dtype), k, v, scale, causal=True, softcap=softcap))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def check(self, out, lse=None):
        (exact, exact_lse), (plain, _) = self.expected(torch.float64), self.expected(self.prefixes.dtype)
        assert_accurate(out.flatten(0, -3), exact, plain)
        if lse is not None:
            torch.testing.assert_close(lse.flatten(0, -2).double(), exact_lse, atol=2e-2, rtol=0)

    def in_fp8(self):
        """The options that run these prompts in FP8."""
        scales = torch.linspace(0.02, 0.05, self.heads, device=self.q.device)
        q_scale = scales.new_tensor([0.5])
        return {"q": (self.q / 0.5).to(FP8), "q_scale": q_scale, "k_scale": scales, "v_scale": scales[:1]}
