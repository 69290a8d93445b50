"""Attention over keys and values that are projected up from latents. The reference takes all at once."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attngen._core.checks import (
    INDEX,
    REAL,
    expect,
    expect_device,
    expect_tensors,
    require_count,
    require_type,
)
from attngen._core.formats import FP8, quantize_fp8
from attngen._core.overlap import require_apart
from attngen._core.ragged_rows import ragged_rows
from attngen._families.attention.outputs import Result, checked_softmax_out
from attngen._families.attention.reference.attend import attention
from attngen._families.mla.reference.cache import slots_in_range
from attngen._families.mla.reference.prefix import Rounds, plan_rounds, prefix_lens
from attngen._families.mla.reference.rows import check_cache, check_format, read_slots
from attngen._families.mla.reference.scale import check_scale

UpProjection = Tensor | Callable[[Tensor], Tensor]


def prefill(
    q: Tensor,
    latent: Tensor,
    k_pe: Tensor | None,
    up_projection: UpProjection,
    *,
    scale: float,
    softcap: float | None = None,
    gapped: bool = False,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    cache: Tensor | None = None,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    budget: int | None = None,
    max_prefix_tokens: int | None = None,
    cache_scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    return_softmax: str | None = None,
    out: Tensor | None = None,
    softmax_out: Tensor | None = None,
) -> Result:
    """`attngen.mla.prefill` in plain PyTorch, in one pass whatever the budget."""
    problem = PrefillProblem(**locals())
    problem.check()
    rows, cu_seqlens_k = problem.all_rows()
    latents, k_pes = rows.tensor_split([latent.shape[-1]], -1)
    k, v = problem.projected(latents)
    k = torch.cat([k[..., : q.shape[-1] - problem.rope_dim], k_pes[:, None].expand(-1, q.shape[-2], -1)], -1)
    if q.dtype == FP8:
        k, v = (quantize_fp8(x, s if s is None else s[..., None]) for x, s in ((k, k_scale), (v, v_scale)))
    options = problem.attention_options
    options |= {"return_softmax": return_softmax, "softmax_out": softmax_out}
    return attention(q, k, v, causal=True, cu_seqlens_k=cu_seqlens_k, out=out, **options)


class PrefillProblem(NamedTuple):
    q: Tensor
    latent: Tensor
    k_pe: Tensor | None
    up_projection: UpProjection
    scale: float
    softcap: float | None
    gapped: bool
    cu_seqlens_q: Tensor | None
    max_seqlen_q: int | None
    cache: Tensor | None
    page_table: Tensor | None
    kv_lens: Tensor | None
    budget: int | None
    max_prefix_tokens: int | None
    cache_scale: Tensor | None
    q_scale: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    return_softmax: str | None
    out: Tensor | None
    softmax_out: Tensor | None

    @property
    def batch(self) -> int:
        return len(self.q) if self.cu_seqlens_q is None else len(self.cu_seqlens_q) - 1

    @property
    def rope_dim(self) -> int:
        return 0 if self.k_pe is None else self.k_pe.shape[-1]

    @property
    def attention_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"scale": self.scale, "softcap": self.softcap}
        options |= {"cu_seqlens_q": self.cu_seqlens_q, "max_seqlen_q": self.max_seqlen_q}
        if self.q.dtype != FP8:
            return options
        return options | {"q_scale": self.q_scale, "k_scale": self.k_scale, "v_scale": self.v_scale}

    def check(self) -> None:
        """Reads no tensor's values, and leaves to attention the options that it takes."""
        q, latent, offsets = self.q, self.latent, self.cu_seqlens_q
        expect_tensors(q=q, latent=latent)
        expect_device(q.device, **self._asdict())
        expect("cu_seqlens_q", offsets, INDEX, ("batch + 1",))
        leading = ("batch", "tokens") if offsets is None else ("tokens",)
        expect("q", q, (*REAL, FP8), (*leading, "heads", "dim"))
        expect("latent", latent, REAL if q.dtype == FP8 else (q.dtype,), (*q.shape[:-2], "latent_dim"))
        expect("k_pe", self.k_pe, (latent.dtype,), (*q.shape[:-2], "rope_dim"))
        if q.shape[-2] == 0:
            raise ValueError(f"q must have at least one head, got shape {list(q.shape)}")
        if self.rope_dim >= q.shape[-1]:
            raise ValueError(f"q has head size {q.shape[-1]}, but needs more than k_pe's {self.rope_dim}")
        if isinstance(self.up_projection, Tensor):
            expect("up_projection", self.up_projection, (latent.dtype,), ("outputs", latent.shape[-1]))
        elif not callable(self.up_projection):
            kind = type(self.up_projection).__name__
            raise TypeError(f"up_projection must be a tensor or a function, not {kind}")
        check_scale(self.scale)
        if self.return_softmax not in (None, "lse", "stats"):
            raise ValueError(f"return_softmax must be 'lse', 'stats' or None, got {self.return_softmax!r}")
        if self.softmax_out is not None:
            checked_softmax_out(self.softmax_out, q.shape[:-1], self.return_softmax)
        for name in ("k_scale", "v_scale"):
            expect(name, getattr(self, name), (torch.float32,), (), (1,), (q.shape[-2],))
        if q.dtype != FP8:
            self._refuse_given("needs FP8 queries", "q_scale", "k_scale", "v_scale")
        require_type("gapped", self.gapped, int)
        self._check_prefix()
        self._check_overlaps("out", self.out)
        self._check_overlaps("softmax_out", self.softmax_out)

    def projected(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """The keys, which lack k_pe or have a gap for it, and the values: `[tokens, heads, dim]` each."""
        project, (heads, dim) = self.up_projection, self.q.shape[-2:]
        v_start = dim if self.gapped else dim - self.rope_dim
        with _keeping_dtype(latent):
            both = F.linear(latent, project) if isinstance(project, Tensor) else project(latent)
        flat, by_head = (len(latent), "outputs"), (len(latent), heads, "outputs")
        expect("up_projection's result", both, (latent.dtype,), flat, by_head)
        outputs = both.shape[1] if both.ndim == 2 else heads * both.shape[2]
        if outputs <= heads * v_start or outputs % heads:
            raise ValueError(
                f"up_projection gives {outputs} channels, but needs {heads} heads of {v_start} + dim_v"
            )
        both = both.reshape(len(latent), heads, outputs // heads)
        return both[..., :v_start], both[..., v_start:]

    def rounds(self) -> Rounds | None:
        if self.cache is None or self.page_table is None or self.budget is None:
            return None
        return plan_rounds(self.cache, self.page_table, self.budget, self.max_prefix_tokens)

    def all_rows(self) -> tuple[Tensor, Tensor]:
        """Each sequence's cached rows and then its new ones, with their offsets."""
        rows = self.latent if self.k_pe is None else torch.cat([self.latent, self.k_pe], -1)
        rows, offsets = rows.flatten(0, -2), self.cu_seqlens_q
        if offsets is None:
            offsets = torch.arange(self.batch + 1, dtype=torch.int32, device=rows.device) * self.q.shape[1]
        if (rounds := self.rounds()) is None:
            return rows, offsets
        assert self.cache is not None and self.page_table is not None and self.kv_lens is not None
        limits = rounds.capacity, rounds.bound, rounds.covered
        lengths = prefix_lens(self.kv_lens, self.cu_seqlens_q, self.q.shape[-3], *limits)
        slots, _ = slots_in_range(self.cache, self.page_table, lengths)
        prefixes = read_slots(self.cache, slots, self.cache_scale, rows.dtype).split_with_sizes(
            lengths.tolist()
        )
        firsts, counts = ragged_rows("cu_seqlens_q", offsets, len(rows))
        parts = [rows[:0]]
        for prefix, first, count in zip(prefixes, firsts.tolist(), counts.tolist(), strict=False):
            parts += [prefix, rows[first : first + count]]
        return torch.cat(parts), F.pad((lengths + counts).cumsum(0), (1, 0)).int()

    def _check_overlaps(self, written: str, result: Tensor | None) -> None:
        if type(result) is not Tensor or torch.compiler.is_compiling():
            return
        # The search takes microseconds, and tensors of other storages need none.
        storage = result.untyped_storage()
        given = {name: x for name, x in self._asdict().items() if name != written and type(x) is Tensor}
        require_apart(
            written, result, **{name: x for name, x in given.items() if x.untyped_storage() is storage}
        )

    def _check_prefix(self) -> None:
        if self.cache is None:
            self._refuse_given(
                "needs cache", "page_table", "kv_lens", "budget", "max_prefix_tokens", "cache_scale"
            )
            return
        for name in ("page_table", "kv_lens", "budget"):
            if getattr(self, name) is None:
                raise ValueError(f"cache needs {name}")
        require_count("budget", self.budget, 1)
        if self.max_prefix_tokens is not None:
            require_count("max_prefix_tokens", self.max_prefix_tokens, 0)
        latent_dim = self.latent.shape[-1]
        check_cache("cache", self.cache, self.latent.dtype, latent_dim + self.rope_dim)
        check_format(self.cache, self.cache_scale, latent_dim, self.rope_dim)
        expect("page_table", self.page_table, INDEX, (self.batch, "pages"))
        expect("kv_lens", self.kv_lens, INDEX, (self.batch,))

    def _refuse_given(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} {reason}")


def _keeping_dtype(latent: Tensor) -> AbstractContextManager[Any]:
    """Turns autocast, which a projection with float32 weights may rely on, to the latent's dtype."""
    device = latent.device.type
    if latent.is_meta or not torch.is_autocast_enabled(device):
        return nullcontext()
    if latent.element_size() > 2:
        return torch.autocast(device, enabled=False)
    return torch.autocast(device, latent.dtype, cache_enabled=False)  # the cache ignores the dtype
