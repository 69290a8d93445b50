# Multi-head latent attention. `workload` names a function of mla.py; attention.yaml describes the fields. Unless a
# row says otherwise it is bf16, with rows of 512 + 64 channels in pages of 64.
rows:
  M1:
    about: MLA decode, 128 requests of 4K keys, 16 heads
    workload: decode
    with: &m1 {batch: 128, tokens: 1, keys: 4096, heads: 16}
    recorded: {flash_mla: 208.5}
    floor: 0.95
    target: 1.03
  M2:
    about: MLA decode, 128 requests of 4K keys, 2 queries each, 128 heads
    workload: decode
    with: {batch: 128, tokens: 2, keys: 4096, heads: 128}
    recorded: {flash_mla: 440.7}
    floor: 0.88
    target: 1.02
  M3:
    about: Sparse MLA prefill, 4K queries, 2,048 of 32K keys, 128 heads
    workload: sparse_prefill
    with: {tokens: 4096, keys: 32768, heads: 128, topk: 2048}
    recorded: {flash_mla: 3703.2}
    floor: 0.88
    target: 1.02
  M4:
    about: MLA decode over an FP8 cache, 128 requests of 4K keys, 16 heads
    workload: decode
    with: {<<: *m1, fp8: true}
  M5:
    about: Sparse MLA decode, 256 queries, 2,048 of 32K packed keys, 128 heads
    workload: sparse_decode
    with: {batch: 128, tokens: 2, keys: 32768, heads: 128, topk: 2048}
  M6:
    about: MLA prefill in rounds of 8K, 4 chunks of 1K after 16K tokens, 32 heads
    workload: chunked_prefill
    with: {batch: 4, tokens: 1024, prefix: 16384, heads: 32, budget: 8192}
  M7:
    about: MLA append of 8K tokens with RoPE, 128 heads, packed cache
    workload: append
    with: {tokens: 8192, heads: 128}
  M-v4-decode:
    about: DeepSeek-V4 decode, 128 requests of 2 queries, 128 + 512 packed rows, 64 heads
    workload: v4_decode
    with: {batch: 128, tokens: 2, rows: 8192, heads: 64, topk: 512}
    recorded: {vllm_flash_mla: 98.4}
    floor: 1.00
    target: 1.20
  M-v4-decode-small:
    about: DeepSeek-V4 decode, 8 requests of 2 queries, 128 + 1,024 packed rows, 128 heads
    workload: v4_decode
    with: {batch: 8, tokens: 2, rows: 8192, heads: 128, topk: 1024}
    recorded: {vllm_flash_mla: 36.5}
    floor: 1.00
    target: 1.50
  M-v4-decode-16:
    about: DeepSeek-V4 decode, 128 requests of 2 queries, 128 + 512 packed rows, 16 heads
    workload: v4_decode
    with: {batch: 128, tokens: 2, rows: 8192, heads: 16, topk: 512}
  M-v4-decode-32:
    about: DeepSeek-V4 decode, 128 requests of 2 queries, 128 + 512 packed rows, 32 heads
    workload: v4_decode
    with: {batch: 128, tokens: 2, rows: 8192, heads: 32, topk: 512}
  M-pool-4:
    about: Pooling 8K tokens by 4 with overlap, into a packed cache
    workload: pooling
    with: {tokens: 8192, ratio: 4, overlap: true}
    floor: 0.70
  M-pool-128:
    about: Pooling 8K tokens by 128, into a packed cache
    workload: pooling
    with: {tokens: 8192, ratio: 128, overlap: false}
    floor: 0.70
