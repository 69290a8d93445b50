"""Calls of the drop-ins, of the kinds that FlashAttention, vLLM and SGLang make, and their checks."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from tests.integrations.compat import flash_oracle as oracle

from attngen.compat import flash_attn, flash_attn_interface

MODULES = {2: flash_attn, 3: flash_attn_interface}
BATCH, HEADS = 3, 6


@dataclass(frozen=True, kw_only=True)
class Case:
    version: int
    queries: int = 20
    keys: int = 144
    kv_heads: int = 2
    dim: int = 64
    dim_v: int | None = None
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: tuple[int, int] = (-1, -1)
    chunk: int = 0
    softcap: float = 0.0
    scale: float | None = None
    slopes: tuple[int, ...] | None = None  # their shape
    sinks: bool = False
    descales: bool = False
    page_size: int | None = None


class Call:
    """A function and its keywords. A subclass builds them, and says which keys each query should see."""

    is_fp8 = False  # descales apply to nothing else

    def __init__(self, case, device):
        self.case, self.device, self.random = case, device, random.Random(repr(case))
        self.generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        self.scores = {"causal": case.causal, "softcap": case.softcap, "softmax_scale": case.scale}
        if case.chunk:
            self.scores["attention_chunk"] = case.chunk
        self.keywords = self.scores | {"window_size": case.window}
        if case.slopes:
            self.keywords["alibi_slopes"] = self.randn(*case.slopes).float().abs() / 8
        if case.sinks:
            self.keywords["sinks"] = self.randn(HEADS)
        if case.descales:  # powers of two, so that the oracle can apply them without rounding
            values = self.random.choices([0.5, 1.0, 2.0], k=3 * BATCH * case.kv_heads)
            descales = torch.tensor(values, device=device).view(3, BATCH, -1)
            self.keywords |= zip(("q_descale", "k_descale", "v_descale"), descales, strict=True)

    def randn(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device, self.case.dtype)

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def new_q(self, *leading):
        return self.randn(*leading, HEADS, self.case.dim) * max(1, self.case.softcap / 4)

    def new_kv(self, *leading):
        case = self.case
        return tuple(self.randn(*leading, case.kv_heads, dim) for dim in (case.dim, case.dim_v or case.dim))

    def ragged_offsets(self, longest):
        """One sequence has the full length, and now and then one is empty."""
        lengths = [longest, self.random.choice([0, 1, longest]), self.random.randint(1, longest)]
        return [0, *accumulate(self.random.sample(lengths, BATCH))]

    def new_pages(self, rows):
        """Caches, and a shuffled page table that leaves some pages unused."""
        width = -(-self.case.keys // self.case.page_size)
        order = self.random.sample(range(rows * width + 2), rows * width)
        return *self.new_kv(rows * width + 2, self.case.page_size), self.ints(order).view(rows, width)

    def expect(self, sequences, longest):
        """`sequences` holds each one's (q, k, v)."""
        given, results = self.keywords, []
        for b, tensors in enumerate(sequences):
            if self.case.descales and self.is_fp8:
                tensors = map(oracle.descaled, tensors, (given[f"{name}_descale"][b] for name in "qkv"))
            slopes = given["alibi_slopes"].expand(BATCH, HEADS)[b] if self.case.slopes else None
            options = {"slopes": slopes, "sinks": given.get("sinks"), "longest": longest, **self.scores}
            results.append(
                oracle.one_sequence(
                    *tensors, version=self.case.version, window_size=self.case.window, **options
                )
            )
        return oracle.joined(results)

    def run(self, module=None):
        return getattr(module or MODULES[self.case.version], self.name)(**self.keywords)

    def check(self, result):
        out, lse, *_ = result
        *leading, heads, _ = self.q.shape
        assert out.shape == (*leading, heads, self.case.dim_v or self.case.dim)
        assert lse.shape == (*leading[:-1], heads, leading[-1])
        assert out.dtype == self.case.dtype and out.is_contiguous() and lse.is_contiguous()
        oracle.assert_matches(*self.rows_in_use(result), self.expected)

    def rows_in_use(self, result):
        out, lse, *_ = result
        return out.flatten(0, -3)[self.rows], lse.movedim(-2, 0).flatten(1)[:, self.rows]


def split(tensor, offsets):
    return [tensor[start:end] for start, end in pairwise(offsets)]


@dataclass(frozen=True, kw_only=True)
class AttentionCase(Case):
    ragged: bool = False
    packed: str = ""  # "qkv" or "kv"
    seqused: bool = False

    def build(self, device):
        return AttentionCall(self, device)


class AttentionCall(Call):
    def __init__(self, case, device):
        super().__init__(case, device)
        varlen, packed = "varlen_" if case.ragged else "", case.packed and f"{case.packed}packed_"
        self.name, self.rows = f"flash_attn_{varlen}{packed}func", slice(None)
        sequences, k, v = self._ragged() if case.ragged else self._batched()
        self.expected = self.expect(sequences, case.keys)
        self.keywords["return_attn_probs"] = True
        if not case.packed:
            self.keywords |= {"q": self.q, "k": k, "v": v}
        elif case.packed == "kv":
            self.keywords |= {"q": self.q, "kv": torch.stack([k, v], dim=-3)}
        elif case.kv_heads == HEADS:
            self.keywords["qkv"] = torch.stack([self.q, k, v], dim=-3)
        else:
            self.keywords |= {"qkv": torch.cat([self.q, k, v], dim=-2), "num_heads_q": HEADS}

    def _batched(self):
        self.q, (k, v) = self.new_q(BATCH, self.case.queries), self.new_kv(BATCH, self.case.keys)
        return zip(self.q, k, v, strict=True), k, v

    def _ragged(self):
        case = self.case
        q_offsets = self.ragged_offsets(case.queries)
        k_offsets = q_offsets if case.packed == "qkv" else self.ragged_offsets(case.keys)
        if case.packed == "qkv":
            self.keywords |= {"cu_seqlens": self.ints(q_offsets), "max_seqlen": case.queries}
        else:
            self.keywords |= {"cu_seqlens_q": self.ints(q_offsets), "max_seqlen_q": case.queries}
            self.keywords |= {"cu_seqlens_k": self.ints(k_offsets), "max_seqlen_k": case.keys}
        self.q = self.new_q(q_offsets[-1])
        queries, lengths = split(self.q, q_offsets), [end - start for start, end in pairwise(k_offsets)]
        if case.page_size:
            k, v, table = self.new_pages(BATCH)
            self.keywords["block_table"] = table
            keys, values = (x[table.long()].flatten(1, 2) for x in (k, v))
        else:
            k, v = self.new_kv(k_offsets[-1])
            keys, values = split(k, k_offsets), split(v, k_offsets)
        if case.seqused:
            lengths = [length - length // 4 for length in lengths]
            self.keywords["seqused_k"] = self.ints(lengths)
            if case.page_size:
                del self.keywords["cu_seqlens_k"]
            elif case.version == 3:
                queries = [q[: len(q) - len(q) // 3] for q in queries]
                self.keywords["seqused_q"] = self.ints([len(q) for q in queries])
                self.rows = [q_offsets[b] + i for b, q in enumerate(queries) for i in range(len(q))]
        return [(queries[b], keys[b][:n], values[b][:n]) for b, n in enumerate(lengths)], k, v


@dataclass(frozen=True, kw_only=True)
class CacheCase(Case):
    new_keys: int = 0
    ragged: bool = False
    batch_idx: bool = False
    leftpad: bool = False
    rotary_dim: int = 0
    interleaved: bool = True
    rotary_seqlens: bool = False

    def build(self, device):
        return CacheCall(self, device)


class CacheCall(Call):
    name, rows = "flash_attn_with_kvcache", slice(None)

    def __init__(self, case, device):
        super().__init__(case, device)
        room = case.keys - max(case.new_keys, case.queries if case.rotary_dim else 0)
        cached = [room, self.random.randint(0, min(room, 2)), self.random.randint(0, room)]
        starts = [self.random.randint(0, length // 2) * case.leftpad for length in cached]
        positions = [length // 2 for length in cached] if case.rotary_seqlens else cached
        self.keywords |= {"cache_seqlens": self.ints(cached), "return_softmax_lse": True}
        if case.leftpad:
            self.keywords["cache_leftpad"] = self.ints(starts)
        if case.rotary_seqlens:
            self.keywords["rotary_seqlens"] = self.ints(positions)

        slots, queries, (keys, values) = self._caches(), self._queries(), self._new_tokens()
        if case.rotary_dim:
            queries, keys = self._rotate(queries, keys, positions)
        k_after, v_after = (self.keywords[name].flatten(0, 1).clone() for name in ("k_cache", "v_cache"))
        sequences = []
        for b in range(BATCH):
            end = cached[b] + len(keys[b])
            k_after[slots[b, cached[b] : end]], v_after[slots[b, cached[b] : end]] = keys[b], values[b]
            used = slots[b, starts[b] : end]
            sequences.append((queries[b], k_after[used], v_after[used]))
        self.caches_after = {"k_cache": k_after, "v_cache": v_after}
        self.expected = self.expect(sequences, longest=slots.shape[1])

    def check(self, result):
        super().check(result)
        for name, after in self.caches_after.items():
            assert torch.equal(self.keywords[name].flatten(0, 1), after), name

    def _caches(self):
        """Returns where each sequence's slots are, counted through the whole cache."""
        case, count = self.case, 2 * BATCH if self.case.batch_idx else BATCH
        if case.page_size:
            k, v, table = self.new_pages(count)
            self.keywords["block_table" if case.version == 2 else "page_table"] = table
        else:
            (k, v), table = self.new_kv(count, case.keys), self.ints(range(count))[:, None]
        self.keywords |= {"k_cache": k, "v_cache": v}
        if case.batch_idx:
            rows = self.keywords["cache_batch_idx"] = self.ints(self.random.sample(range(count), BATCH))
            table = table[rows.long()]
        return (table[..., None] * k.shape[1] + self.ints(range(k.shape[1]))).flatten(1).long()

    def _queries(self):
        if not self.case.ragged:
            self.q = self.keywords["q"] = self.new_q(BATCH, self.case.queries)
            return self.q
        offsets = self.ragged_offsets(self.case.queries)
        self.q = self.new_q(offsets[-1])
        self.keywords |= {"q": self.q, "cu_seqlens_q": self.ints(offsets), "max_seqlen_q": self.case.queries}
        return split(self.q, offsets)

    def _new_tokens(self):
        case = self.case
        if not case.new_keys:
            return self.new_kv(BATCH, 0)
        if not case.ragged:
            self.keywords["k"], self.keywords["v"] = new = self.new_kv(BATCH, case.new_keys)
            return new
        is_shared = case.new_keys == case.queries
        offsets = (
            self.keywords["cu_seqlens_q"] if is_shared else self.ints(self.ragged_offsets(case.new_keys))
        )
        k, v = self.new_kv(int(offsets[-1]))
        self.keywords |= {"k": k, "v": v, "cu_seqlens_k_new": offsets}
        return split(k, offsets.tolist()), split(v, offsets.tolist())

    def _rotate(self, queries, keys, positions):
        case = self.case
        angles = 3 * self.randn(case.keys, case.rotary_dim // 2)
        cos, sin = angles.cos(), angles.sin()
        self.keywords |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": case.interleaved}

        def turn(sequences, step):
            return [
                oracle.rotated(x, cos, sin, first + step * torch.arange(len(x)), case.interleaved)
                for x, first in zip(sequences, positions, strict=True)
            ]

        return turn(queries, int(case.causal or case.window != (-1, -1) or case.chunk > 0)), turn(keys, 1)


def _sample_common(draw, lengths):
    version, (queries, keys) = draw([2, 3]), draw(lengths)
    dim, dim_v = draw([(dim, None) for dim in (32, 40, 59, 64, 80, 96, 111, 128, 160, 192, 224, 256)])
    if version == 3:
        dim, dim_v = draw([(dim, None)] * 4 + [(192, 128), (64, 256)])
    side = [-1, 0, 5, keys // 2, keys]
    return {
        "version": version,
        "queries": queries,
        "keys": keys,
        "kv_heads": draw([1, 2, 3, HEADS]),
        "dim": dim,
        "dim_v": dim_v,
        "dtype": draw([torch.float16, torch.bfloat16]),
        "causal": draw([False, True]),
        "window": draw([(-1, -1), (draw(side), draw(side))]),
        "softcap": draw([0.0, 0.0, 15.0]),
        "scale": draw([None, None, 0.07]),
        "slopes": draw([None, (HEADS,), (BATCH, HEADS)]) if version == 2 else None,
        "sinks": version == 3 and draw([False, False, True]),
        "descales": version == 3 and draw([False, False, True]),
    }


def sample_attention(seed):
    draw = random.Random(seed).choice
    fields = _sample_common(draw, [(1, 147), (3, 300), (113, 203), (128, 128), (239, 3), (150, 97)])
    form = draw(["", "", "ragged", "ragged", "ragged", "qkv", "kv" if fields["version"] == 2 else ""])
    if form == "ragged":
        fields |= {"ragged": True, "seqused": draw([False, True]), "page_size": draw([None, None, 16, 256])}
    elif form:
        fields |= {"packed": form, "dim_v": None, "ragged": fields["version"] == 2 and draw([False, True])}
    if form == "qkv":
        fields["queries"] = fields["keys"] = max(fields["queries"], 33)
        fields["kv_heads"] = HEADS if fields["version"] == 2 else fields["kv_heads"]
    return AttentionCase(**fields)


def sample_cache(seed):
    draw = random.Random(seed).choice
    fields = _sample_common(draw, [(1, 128), (1, 339), (3, 200), (16, 256), (64, 211), (128, 128)])
    new_keys = draw([0, fields["queries"], fields["queries"], 1 + fields["queries"] // 3])
    rotary_dim = draw([0, 16, fields["dim"] // 16 * 16]) if new_keys else 0
    is_third = fields["version"] == 3
    return CacheCase(
        **fields,
        new_keys=new_keys,
        rotary_dim=rotary_dim,
        interleaved=draw([False, True]),
        rotary_seqlens=is_third and draw([False, True]),
        ragged=is_third and draw([False, True]),
        batch_idx=draw([False, True]),
        leftpad=draw([False, True]),
        page_size=draw([None, None, 1, 4, 128]),
    )


SAMPLED = {f"attention{seed}": sample_attention(seed) for seed in range(100)}
SAMPLED |= {f"kvcache{seed}": sample_cache(seed) for seed in range(100)}
_THIRD = [case for case in SAMPLED.values() if case.version == 3]
SAMPLED |= {f"chunks{n}": replace(case, chunk=(7, 16, 50, 128)[n % 4]) for n, case in enumerate(_THIRD[::3])}
_WIDE = [(512, None), (256, 512), (320, None), (507, None)]
_NARROW = [case for case in _THIRD[1::8] if not getattr(case, "packed", "")]
SAMPLED |= {
    f"wide{n}": replace(case, dim=_WIDE[n % 4][0], dim_v=_WIDE[n % 4][1]) for n, case in enumerate(_NARROW)
}

# Between them, these reach every tensor operation that the drop-ins add to the kernels.
_ROTARY = {"new_keys": 20, "rotary_dim": 32}
_SLOPES = {"version": 2, "causal": True, "slopes": (BATCH, HEADS)}
EVERY_PATH = {
    "padded": AttentionCase(**_SLOPES, dim=59, packed="kv"),
    "ragged-alibi": AttentionCase(**_SLOPES, ragged=True, page_size=16),
    "packed-heads": AttentionCase(version=3, packed="qkv", queries=144, descales=True),
    "seqused": AttentionCase(version=3, ragged=True, seqused=True, descales=True, window=(9, 2)),
    "vllm": AttentionCase(version=3, ragged=True, seqused=True, page_size=16, causal=True, sinks=True),
    "chunks": CacheCase(version=3, **_ROTARY, chunk=24, leftpad=True),
    "fused-rotary": CacheCase(**_SLOPES, **_ROTARY, leftpad=True),
    "padded-cache": CacheCase(version=2, **_ROTARY, dim=59, batch_idx=True),
    "ragged-rotary": CacheCase(
        version=3,
        new_keys=7,
        rotary_dim=32,
        causal=True,
        ragged=True,
        rotary_seqlens=True,
        page_size=4,
        batch_idx=True,
    ),
}
