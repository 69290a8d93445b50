"""Small calls that a drop-in and its original both take, and the time that each costs the host."""

import timeit
from functools import partial

import torch

LENGTHS = (5, 9)


class Tensors:
    def __init__(self, device, multiprocessors):
        self.device, self.multiprocessors = device, multiprocessors
        self.lengths, self.table = self.ints(*LENGTHS), self.ints(0, 1, 2, 3).view(2, 2)
        self.caches = self.normal(4, 256, 2, 128), self.normal(4, 256, 2, 128)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape, device=self.device).to(dtype)

    def ints(self, *values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def qkv(self, *rows):
        return [self.normal(*rows, heads, 128) for heads in (8, 2, 2)]


def batched(module, made):
    return partial(module.flash_attn_func, *made.qkv(1, 128), causal=True)


def ragged(module, made):
    offsets = made.ints(0, 128)
    return partial(module.flash_attn_varlen_func, *made.qkv(128), offsets, offsets, 128, 128, causal=True)


def as_vllm(module, made):
    q, (k, v) = made.normal(2, 8, 128), made.caches
    keywords = {"q": q, "k": k, "v": v, "out": torch.empty_like(q), "block_table": made.table}
    keywords |= {"cu_seqlens_q": made.ints(0, 1, 2), "max_seqlen_q": 1}
    keywords |= {"seqused_k": made.lengths, "max_seqlen_k": max(LENGTHS)}
    keywords |= {"softmax_scale": 0.1, "causal": True, "window_size": [-1, -1], "softcap": 0}
    keywords |= {"fa_version": 3, "num_splits": 0}
    keywords |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), made.lengths[0].float().expand(2, 2))
    unused = "alibi_slopes scheduler_metadata s_aux dynamic_causal mask_mod aux_tensors"
    return partial(module.flash_attn_varlen_func, **keywords, **dict.fromkeys(unused.split()))


def cached(module, made, appends=False, rotates=False, paged=True):
    q, k, v = made.qkv(2, 1)
    keywords = {"cache_seqlens": made.lengths, "page_table": made.table if paged else None}
    if appends:
        keywords |= {"k": k, "v": v}
    if rotates:
        keywords |= {"rotary_cos": made.normal(512, 64), "rotary_sin": made.normal(512, 64)}
    caches = made.caches if paged else [cache[:2] for cache in made.caches]
    return partial(module.flash_attn_with_kvcache, q, *caches, **keywords)


def dense_mla(module, made):
    q, cache = made.normal(2, 1, 16, 576), made.normal(4, 64, 1, 576)
    metadata = module.get_mla_metadata(made.lengths, 16, 1)
    return partial(module.flash_mla_with_kvcache, q, cache, made.table, made.lengths, 512, *metadata)


def sparse_mla(module, made):
    indices = made.ints(*range(256)).view(2, 1, 128)
    return partial(
        module.flash_mla_sparse_fwd, made.normal(2, 64, 576), made.normal(256, 1, 576), indices, 0.1
    )


def logits(module, made):
    q, k = (made.normal(*rows, 128, dtype=torch.float8_e4m3fn) for rows in ((128, 64), (1024,)))
    scales, weights = (made.normal(*shape, dtype=torch.float32).abs() for shape in ((1024,), (128, 64)))
    return partial(
        module.fp8_mqa_logits, q, (k, scales), weights, made.ints(0).repeat(128), made.ints(1024).repeat(128)
    )


def paged_logits(module, made):
    q, weights = made.normal(2, 1, 64, 128, dtype=torch.float8_e4m3fn), made.normal(2, 64).float()
    cache, lengths = (
        torch.zeros(4, 64, 1, 132, dtype=torch.uint8, device=made.device),
        made.lengths.view(2, 1),
    )
    schedule = module.get_paged_mqa_logits_metadata(lengths, 64, made.multiprocessors)
    return partial(module.fp8_paged_mqa_logits, q, cache, weights, lengths, made.table, schedule, 128, False)


# The original's module, the drop-in's, and what makes the call.
_FLASH = "flash_attn_interface", "attngen.compat.flash_attn_interface"
_MLA, _GEMM = (("flash_mla", "attngen.compat.flash_mla"), ("deep_gemm", "attngen.compat.deep_gemm"))
CALLS = {
    "func": (*_FLASH, batched),
    "varlen": (*_FLASH, ragged),
    "varlen as vLLM": ("vllm.vllm_flash_attn", _FLASH[1], as_vllm),
    "kvcache": (*_FLASH, cached),
    "kvcache, new keys": (*_FLASH, partial(cached, appends=True)),
    "kvcache, new keys, unpaged": (*_FLASH, partial(cached, appends=True, paged=False)),
    "kvcache, rotary": (*_FLASH, partial(cached, appends=True, rotates=True)),
    "dense MLA": (*_MLA, dense_mla),
    "sparse MLA": (*_MLA, sparse_mla),
    "logits": (*_GEMM, logits),
    "paged logits": (*_GEMM, paged_logits),
}


def microseconds(*calls):
    """The least that each takes. They take turns, in bursts that are too short to fill the stream's queue."""
    timers = [timeit.Timer(call, setup=torch.cuda.synchronize) for call in calls]
    rounds = [[timer.timeit(number=20) for timer in timers] for _ in range(60)]
    return [min(times) / 20 * 1e6 for times in zip(*rounds, strict=True)]
