"""In PyTorch, the CUDA kernels with which Kimi's MLA layer writes and reads its cache past the back end."""

import torch
from vllm.models.kimi_k3.nvidia import mla
from vllm.v1.attention.ops.merge_attn_states import _merge_attn_states_torch


def _store(latent, k_pe, cache, slots):
    rows, size = torch.cat([latent, k_pe.flatten(1)], -1)[slots >= 0], cache.shape[1]
    cache[slots[slots >= 0] // size, slots[slots >= 0] % size] = rows


def _keys(k_nope, k_pe):
    return torch.cat([k_nope, k_pe.reshape(len(k_pe), 1, -1).expand(-1, k_nope.shape[1], -1)], -1)


def _keys_and_store(q, k_nope, k_pe, latent, cache, slots, *_):
    _store(latent, k_pe, cache, slots)
    return _keys(k_nope, k_pe)


def _queries_and_store(q_nope, q_pe, latent, k_pe, cache, slots, **_):
    _store(latent, k_pe, cache, slots)
    return torch.cat([q_nope, q_pe], -1)


def _gather(src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    for blocks, begin, end, start in zip(block_table, cu_seq_lens, cu_seq_lens[1:], seq_starts, strict=False):
        dst[begin:end] = src_cache[blocks.long()].flatten(0, 1)[start : start + end - begin]


mla.fused_mla_kv_concat = _keys
mla.fused_mla_key_concat_kv_cache_insert = _keys_and_store
mla.fused_mla_decode_q_concat_kv_cache_insert = _queries_and_store
mla.merge_attn_states = _merge_attn_states_torch  # the Triton kernel is slow to interpret
mla.ops.gather_and_maybe_dequant_cache = _gather
