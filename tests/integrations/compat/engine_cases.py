"""Calls with the keywords that vLLM 0.36 and SGLang 1.0 pass, and the keys that each query must see."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from attngen.compat import flash_attn_interface as fa3
from attngen.compat import flash_mla

FP8 = torch.float8_e4m3fn
PAGE, PAGES_EACH, HEADS, SCALE = 16, 6, 4, 0.07
QUERIES, KEYS = (21, 1, 0, 3), (70, 33, 5, 3)


def causal(sequence, own, key):
    return key <= own


@dataclass
class Case:
    """Ragged queries over a paged cache. `call` returns the output, and a `[tokens, heads]` LSE or None."""

    call: Callable
    sees: Callable = causal
    widths: tuple = (64, 64)  # of keys and values; the values of a latent cache are the start of its keys
    queries: tuple = QUERIES
    is_fp8: bool = False
    cache_dtype: torch.dtype | None = None  # under 16-bit queries
    softcap: float = 0.0

    def build(self, device, run=lambda function, *args, **options: function(*args, **options)):
        self.device, self.run, (dim, dim_v) = device, run, self.widths
        self.is_latent, self.batch = dim_v == 512, len(KEYS)
        generator, pages = torch.Generator().manual_seed(0), self.batch * PAGES_EACH

        def normal(*shape):
            values = torch.randn(shape, generator=generator)
            return values.to(FP8 if self.is_fp8 else torch.bfloat16).to(device)

        self.q, self.k = normal(sum(self.queries), HEADS, dim), normal(pages, PAGE, 1, dim)
        self.v = self.k[..., :dim_v] if self.is_latent else normal(pages, PAGE, 1, dim_v)
        if self.cache_dtype:
            self.k, self.v = self.k.to(self.cache_dtype), self.v.to(self.cache_dtype)
        self.table = torch.randperm(pages, generator=generator).int().view(self.batch, -1).to(device)
        self.offsets, self.lengths = self.ints([0, *itertools.accumulate(self.queries)]), self.ints(KEYS)
        # Powers of two, so that the oracle's inputs are exact.
        self.q_descale, self.kv_descale = (torch.tensor(x, device=device) for x in (0.5, 2.0))
        return self

    def ints(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def slots(self, sequence):
        keys = torch.arange(KEYS[sequence], device=self.device)
        return self.table[sequence][keys // PAGE] * PAGE + keys % PAGE

    def rows(self, cache):
        """The keys or values in use, end to end."""
        return cache.flatten(0, 1)[torch.cat([self.slots(sequence) for sequence in range(self.batch)])]

    def expected(self, dtype):
        q_descale = self.q_descale if self.is_fp8 else 1
        kv_descale = self.kv_descale if self.is_fp8 or self.cache_dtype else 1
        k, v = (self.rows(x.to(dtype) * kv_descale)[:, 0].split(KEYS) for x in (self.k, self.v))
        outs, lses = [], []
        for sequence, q in enumerate((self.q.to(dtype) * q_descale).split(self.queries)):
            keys = torch.arange(KEYS[sequence], device=self.device)
            own = torch.arange(KEYS[sequence] - len(q), KEYS[sequence], device=self.device)
            seen = self.sees(sequence, own[:, None, None], keys)
            scores = q @ k[sequence].T * SCALE
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            scores = scores.masked_fill(~seen, -math.inf)
            outs.append(scores.softmax(-1).nan_to_num() @ v[sequence])
            lses.append(scores.logsumexp(-1))
        return torch.cat(outs).double(), torch.cat(lses).double()

    def check(self):
        out, lse = self.call(self)
        (exact, exact_lse), (plain, _) = self.expected(torch.float64), self.expected(torch.bfloat16)
        allowed = 2 * (plain - exact).abs().max().item()
        rounding = torch.finfo(out.dtype).eps / 2 if out.dtype == FP8 else 0
        torch.testing.assert_close(out.double(), exact, atol=allowed, rtol=rounding)
        if lse is not None:
            torch.testing.assert_close(lse.double(), exact_lse, atol=2e-3, rtol=0)


def latent_parts(case):
    return {"q": case.q[..., 512:], "k": case.k[..., 512:], "v": case.v, "q_v": case.q[..., :512]}


def vllm(case, **changes):
    """Its decoder's call, with all else that its wrapper has at the defaults."""
    unused = (
        "cu_seqlens_k q_v alibi_slopes s_aux output_scale cp_tot_seqused_k mask_mod block_sparse_tensors "
        "aux_tensors aux_tensor_leading_dims dynamic_causal gather_kv_indices gather_kv_valid_length"
    )
    descale = case.kv_descale.expand(case.batch, 1)  # which it passes for a 16-bit cache too
    keywords = dict.fromkeys(unused.split()) | {
        "q": case.q,
        "k": case.k,
        "v": case.v,
        "out": case.q.new_full((len(case.q), HEADS, case.widths[1]), math.nan),
        "cu_seqlens_q": case.offsets,
        "max_seqlen_q": max(case.queries),
        "seqused_k": case.lengths,
        "max_seqlen_k": max(KEYS),
        "block_table": case.table,
        "softmax_scale": SCALE,
        "causal": True,
        "window_size": [-1, -1],
        "softcap": case.softcap,
        "dropout_p": 0.0,
        "deterministic": False,
        "return_attn_probs": False,
        "return_softmax_lse": True,
        "scheduler_metadata": case.ints([0]),
        "fa_version": 3,
        "num_splits": 0,
        "cp_world_size": 1,
        "cp_rank": 0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale),
    }
    keywords |= (latent_parts(case) if case.is_latent else {}) | changes
    out, lse = case.run(fa3.flash_attn_varlen_func, **keywords)
    assert keywords["out"] is None or out is keywords["out"]
    return out, lse if case.is_latent and keywords["fa_version"] == 4 else lse.T


def ragged_keys(case):
    offsets = case.ints([0, *itertools.accumulate(KEYS)])
    k, v = case.rows(case.k[..., 512:] if case.is_latent else case.k), case.rows(case.v)
    return {"k": k, "v": v, "cu_seqlens_k": offsets, "seqused_k": None, "block_table": None}


def vllm_fp8_result(case):
    out, lse = vllm(case, **ragged_keys(case), fa_version=4, out=None, output_scale=case.q_descale * 2)
    assert out.dtype == FP8
    return out, lse


def vllm_shard(case, **changes):
    """Rank 1 of 3. Its whole sequences have 3 n keys, of which it holds n."""
    return vllm(case, cp_world_size=3, cp_rank=1, cp_tot_seqused_k=case.lengths * 3, **changes)


def on_shard(sequence, own, key):
    return 3 * key + 1 <= own + 2 * KEYS[sequence]


def listed(sequence, own, key):
    return (key <= own) & ((key + own) % 3 == 0)


def lists(case):
    """The slots that `listed` gives each token, with -1 in every other place, and how many places count."""
    rows, counts = case.ints([[-1] * 128] * len(case.q)), []
    for sequence, count in enumerate(case.queries):
        for own in range(KEYS[sequence] - count, KEYS[sequence]):
            slots = case.slots(sequence)[listed(sequence, own, torch.arange(KEYS[sequence]))]
            rows[len(counts), : 2 * len(slots) : 2] = slots
            rows[len(counts), 2 * len(slots) :] = 0
            counts.append(2 * len(slots))
    return rows, case.ints(counts)


def vllm_gathered(case):
    """Each token is a sequence, whose keys are the whole cache."""
    (rows, counts), cache, tokens = lists(case), case.k.flatten(0, 1), len(case.q)
    sequences = {
        "cu_seqlens_q": case.ints(range(tokens + 1)),
        "cu_seqlens_k": case.ints([0] * (tokens + 1)),
        "seqused_k": case.ints([len(cache)] * tokens),
        "max_seqlen_q": 1,
        "max_seqlen_k": len(cache),
    }
    keys = {"k": cache[..., 512:], "v": cache[..., :512], "block_table": None, "causal": False}
    return vllm(
        case, **sequences, **keys, fa_version=4, gather_kv_indices=rows, gather_kv_valid_length=counts
    )


def sglang_cache(case, window=(-1, -1), chunk=None):
    """It passes 28 arguments by position."""
    q, k, qv = (
        (case.q[..., 512:], case.k[..., 512:], case.q[..., :512])
        if case.is_latent
        else (case.q, case.k, None)
    )
    if only_qv := not q.shape[-1]:
        q = k = None
    tensors = q, k, case.v, None, None, qv, None, None
    sequences = case.lengths, None, None, case.table, case.offsets, case.offsets, max(case.queries), None
    options = None, None, None, SCALE, True, window, chunk, 0.0, True, None, 0, None
    extras = {"sm_margin": 0, "only_qv": only_qv, "return_softmax_lse": True, "sinks": None}
    out, lse, *_ = case.run(fa3.flash_attn_with_kvcache, *tensors, *sequences, *options, **extras)
    return out, lse.T


def sglang_varlen(case, **changes):
    keywords = dict.fromkeys(
        ["cu_seqlens_k", "seqused_q", "qv", "q_descale", "k_descale", "v_descale", "pack_gqa", "sinks"]
    )
    keywords |= {"q": case.q, "k": case.k, "v": case.v, "page_table": case.table, "seqused_k": case.lengths}
    keywords |= {"cu_seqlens_q": case.offsets, "max_seqlen_q": max(case.queries), "max_seqlen_k": max(KEYS)}
    keywords |= {"softmax_scale": SCALE, "causal": True, "window_size": (-1, -1), "attention_chunk": 0}
    keywords |= {
        "softcap": 0.0,
        "num_splits": 1,
        "only_qv": False,
        "sm_margin": 0,
        "return_softmax_lse": True,
    }
    out, lse = case.run(fa3.flash_attn_varlen_func, **keywords | changes)
    return out, lse.T


def batched_qv(case):
    """Of each sequence's two queries, the last sequence uses the first alone."""
    q = case.q.unflatten(0, (case.batch, 2))
    tensors = {
        "q": q[..., 512:],
        "k": case.k[..., 512:],
        "qv": q[..., :512],
        "seqused_q": case.ints([2, 2, 2, 1]),
    }
    keywords = {"v": case.v, "page_table": case.table, "seqused_k": case.lengths, "softmax_scale": SCALE}
    out, lse = case.run(
        fa3.flash_attn_varlen_func, **tensors, **keywords, causal=True, return_attn_probs=True
    )
    return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


def first_of_the_last(sequence, own, key):
    return key <= own if sequence < 3 else (own == KEYS[3] - 2) & (key >= 0)


def dense_mla(case, function, metadata, **keywords):
    q = case.q.unflatten(0, (case.batch, -1))
    tensors = {"q": q, "k_cache": case.k, "block_table": case.table, "cache_seqlens": case.lengths}
    options = {"head_dim_v": 512, "softmax_scale": SCALE, "causal": True}
    out, lse = case.run(function, **tensors, **options, tile_scheduler_metadata=metadata, **keywords)
    assert out is keywords.get("out", out)
    return out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)


def descales(case):
    return {"descale_q": case.q_descale.reshape(1), "descale_k": case.kv_descale.reshape(1)}


def vllm_mla(case, **keywords):
    metadata, _ = flash_mla.get_mla_metadata(case.lengths, 2 * HEADS, 1, is_fp8_kvcache=False)
    out = case.q.new_empty(case.batch, 2, HEADS, 512)
    return dense_mla(case, flash_mla.flash_mla_with_kvcache, metadata, out=out, **keywords)


def vllm_mla_unsplit(case):
    """For batch invariance, it puts tensors of its own into the metadata."""
    metadata = flash_mla.FlashMLASchedMeta(case.ints([[0, 0, 3, 1, 0, 0, 0, 0]]), case.ints([0] * 5))
    return dense_mla(case, flash_mla.flash_mla_with_kvcache, metadata, is_fp8_kvcache=False)


def vllm_mla_fp8(case):
    parts, splits = flash_mla.get_mla_metadata_dense_fp8(case.lengths, 2 * HEADS, 1)
    assert parts.shape[1] == 8 and splits.shape == (case.batch + 1,)  # as its buffers for graphs have them
    return dense_mla(case, flash_mla.flash_mla_with_kvcache_fp8, parts, num_splits=splits, **descales(case))


def sglang_mla(case):
    tensors = flash_mla.get_mla_decoding_metadata(
        case.lengths, 2 * HEADS, 1, None, case.is_fp8, None, use_legacy=True
    )
    metadata = flash_mla.FlashMLASchedMeta(tile_scheduler_metadata=tensors[0], num_splits=tensors[1])
    unused = (
        "indices attn_sink extra_k_cache extra_indices_in_kvcache topk_length extra_topk_length kv_format"
    )
    keywords = dict.fromkeys(f"{unused} descale_q descale_k".split()) | (
        descales(case) if case.is_fp8 else {}
    )
    function = flash_mla.flash_mla_with_kvcache
    return dense_mla(case, function, metadata, is_fp8_kvcache=case.is_fp8, use_legacy=True, **keywords)


def sparse_mla(case, **keywords):
    rows, counts = lists(case)
    call = case.q, case.k.flatten(0, 1), rows[:, None], SCALE, 512, None, counts
    out, _, lse = case.run(flash_mla.flash_mla_sparse_fwd, *call, **keywords)
    assert out is keywords.get("out", out)
    return out, lse.nan_to_num(posinf=-math.inf) * (math.log(2) if keywords.get("return_log2_lse") else 1)


def window(left, right):
    return lambda sequence, own, key: (own - left <= key) & (key <= own + right)


def second_and_last_are_causal(left, right):
    return lambda sequence, own, key: window(left, 0 if sequence % 2 else right)(sequence, own, key)


def vllm_dynamic(case, **changes):
    return vllm(case, fa_version=4, dynamic_causal=case.ints([0, 1, 0, 1]), **changes)


LATENT = {"widths": (576, 512)}
STEP = LATENT | {"queries": (2, 2, 2, 2)}
CASES = {
    "vllm": Case(vllm),
    "vllm, version 4": Case(lambda case: vllm(case, fa_version=4)),
    "vllm, FP8 result": Case(vllm_fp8_result, widths=(192, 128)),
    "vllm, causal by sequence": Case(vllm_dynamic, second_and_last_are_causal(999, 999)),
    "vllm, causal by sequence in a window": Case(
        lambda case: vllm_dynamic(case, causal=False, window_size=[7, 7]), second_and_last_are_causal(7, 7)
    ),
    "vllm, a shard": Case(vllm_shard, on_shard),
    "vllm, a shard of ragged keys": Case(lambda case: vllm_shard(case, **ragged_keys(case)), on_shard),
    "vllm, an e4m3 cache": Case(vllm, cache_dtype=FP8),
    "vllm, a descale with no axis": Case(lambda case: vllm(case, k_descale=case.kv_descale), cache_dtype=FP8),
    "vllm, an e5m2 cache": Case(vllm, cache_dtype=torch.float8_e5m2),
    "vllm, q_v": Case(vllm, **LATENT),
    "vllm, q_v with softcap": Case(vllm, softcap=1.5, **LATENT),
    "vllm, q_v beside 32 channels": Case(vllm, widths=(544, 512)),
    "vllm, q_v on a shard": Case(vllm_shard, on_shard, **LATENT),
    "vllm, q_v of listed rows": Case(vllm_gathered, listed, **LATENT),
    "qv, a window over ragged keys": Case(
        lambda case: vllm(case, **ragged_keys(case), causal=False, window_size=(9, 2)), window(9, 2), **LATENT
    ),
    "qv, seqused_q": Case(batched_qv, first_of_the_last, **STEP),
    "sglang": Case(sglang_cache),
    "sglang, pages in varlen": Case(sglang_varlen),
    "sglang, qv": Case(sglang_cache, **LATENT),
    "sglang, only_qv": Case(sglang_cache, widths=(512, 512)),
    "sglang, only_qv in varlen": Case(
        lambda case: sglang_varlen(case, q=None, k=None, qv=case.q, only_qv=True), widths=(512, 512)
    ),
    "sglang, qv in a window": Case(lambda case: sglang_cache(case, window=(20, 0)), window(20, 0), **LATENT),
    "sglang, qv in chunks": Case(
        lambda case: sglang_cache(case, chunk=12),
        lambda sequence, own, key: (key <= own) & (key // 12 == own // 12),
        **LATENT,
    ),
    "vllm, FlashMLA": Case(vllm_mla, **STEP),
    "vllm, FlashMLA invariant": Case(lambda case: vllm_mla(case, enable_batch_invariant=True), **STEP),
    "vllm, FlashMLA with its own schedule": Case(vllm_mla_unsplit, **STEP),
    "vllm, FlashMLA in FP8": Case(vllm_mla_fp8, is_fp8=True, **STEP),
    "vllm, sparse FlashMLA": Case(
        lambda case: sparse_mla(case, out=case.q.new_empty(len(case.q), HEADS, 512)), listed, **LATENT
    ),
    "sglang, FlashMLA": Case(sglang_mla, **STEP),
    "sglang, FlashMLA in FP8": Case(sglang_mla, is_fp8=True, **STEP),
    "sglang, sparse FlashMLA": Case(
        lambda case: sparse_mla(case, use_legacy=True, return_log2_lse=True), listed, **LATENT
    ),
}
