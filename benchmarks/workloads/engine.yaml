# An engine's steps. `workload` names a function of engine.py; attention.yaml describes the fields and the defaults.
# Each entry of `requests` is [count, queries, keys]. vLLM's FlashAttention-4 is only recorded, never run.
rows:
  E-mixed-step:
    about: A chunk of 2K over 8K keys, with 128 decodes over 4K
    workload: step
    with: {requests: [[1, 2048, 8192], [128, 1, 4096]]}
    floor: 1.12
    target: 1.30
  E-mixed-chat:
    about: 3 short prompts, with 200 ragged decodes over up to 8K keys
    workload: chat
    with: {prompts: [[1, 300, 900], [1, 700, 700], [1, 37, 2100]], batch: 200, keys: 8192}
    floor: 1.00
    target: 1.20
  E-fresh-prompts:
    about: 16 ragged prompts of up to 2,400, paged
    workload: fresh_prompts
    with: {batch: 16, tokens: 2400}
    floor: 1.03
    target: 1.20
  E-shared-prefix:
    about: 64 decodes over 16K shared keys and 256 of their own
    workload: shared_prefix
    with: {batch: 64, prefix: 16384, own: 256}
    floor: 1.00
    target: 1.30
  E-one-kv-head-decode:
    about: 256 decodes over 2K keys, 8/1 heads
    workload: step
    with: {requests: [[256, 1, 2048]], heads: 8, kv_heads: 1}
    floor: 1.08
    target: 1.18
  E-drafts-16:
    about: 32 requests of 16 drafts over 8K keys
    workload: step
    with: {requests: [[32, 16, 8192]]}
    floor: 0.97
    target: 1.03
  E-window-128-prefill:
    about: 2 prompts of 4K, window of 128, head size 64, 64/8 heads
    workload: step
    with: {requests: [[2, 4096, 4096]], heads: 64, dim: 64, window_left: 127}
    floor: 1.05
    target: 1.60
  E-window-128-decode:
    about: 128 decodes over 8K keys, window of 128, head size 64, 64/8 heads
    workload: step
    with: {requests: [[128, 1, 8192]], heads: 64, dim: 64, window_left: 127}
    floor: 1.90
    target: 2.40
  E-size-64-prefill:
    about: 2 chunks of 2K over 16K keys, head size 64, 64/8 heads
    workload: step
    with: {requests: [[2, 2048, 16384]], heads: 64, dim: 64}
    floor: 1.02
    target: 1.12
  E-size-64-decode:
    about: 64 decodes over 8K keys, head size 64, 64/8 heads
    workload: step
    with: {requests: [[64, 1, 8192]], heads: 64, dim: 64}
    floor: 0.99
    target: 1.07
  E-size-96-decode:
    about: 32 decodes over 2K keys, head size 96, 32/32 heads
    workload: step
    with: {requests: [[32, 1, 2048]], kv_heads: 32, dim: 96}
    floor: 1.00
    target: 1.10
  E-size-256-prefill:
    about: 2 chunks of 2K over 16K keys, head size 256, 16/2 heads
    workload: step
    with: {requests: [[2, 2048, 16384]], heads: 16, kv_heads: 2, dim: 256}
    floor: 0.98
    target: 1.03
  E-size-256-decode:
    about: 64 decodes over 8K keys, head size 256, 16/2 heads
    workload: step
    with: {requests: [[64, 1, 8192]], heads: 16, kv_heads: 2, dim: 256}
    floor: 0.98
    target: 1.03
  E-size-512-prefill:
    about: 1 prompt of 8K, head size 512, 32/4 heads
    workload: unpaged
    with: {batch: 1, tokens: 8192, kv_heads: 4, dim: 512}
    recorded: {vllm_fa4: 3020.2}
    floor: 0.92
    target: 1.02
  E-size-512-decode:
    about: 64 decodes over 4K keys, head size 512, 32/4 heads
    workload: step
    with: {requests: [[64, 1, 4096]], kv_heads: 4, dim: 512}
    recorded: {vllm_fa4: 687.4}
    floor: 0.93
    target: 0.98
  E-fp8-128:
    about: FP8, 1 prompt of 16K, unpaged
    workload: unpaged
    with: {batch: 1, tokens: 16384, dtype: fp8}
    recorded: {vllm_fa4: 2539.9}
    floor: 1.08
    target: 1.25
  E-fp8-256:
    about: FP8, 2 prompts of 8K, unpaged, no mask, head size 256, 16/16 heads
    workload: unpaged
    with: {batch: 2, tokens: 8192, heads: 16, kv_heads: 16, dim: 256, causal: false, dtype: fp8}
    recorded: {vllm_fa4: 2714.4}
    floor: 1.25
    target: 1.40
  E-fp8-cache-prefill:
    about: FP8 cache, 2 chunks of 2K over 16K keys, bf16 queries
    workload: step
    with: {requests: [[2, 2048, 16384]], cache: fp8}
    recorded: {vllm_fa4: 1303.1}
    floor: 0.81
    target: 0.90
  E-fp8-paged-prefill:
    about: FP8 queries and cache, 2 chunks of 2K over 16K keys
    workload: step
    with: {requests: [[2, 2048, 16384]], cache: fp8, queries: fp8}
    recorded: {vllm_fa4: 1321.7}
    floor: 1.05
    target: 1.20
  E-fp8-paged-prefill-256:
    about: FP8 queries and cache, 2 chunks of 2K over 16K keys, head size 256, 16/2 heads
    workload: step
    with: {requests: [[2, 2048, 16384]], heads: 16, kv_heads: 2, dim: 256, cache: fp8, queries: fp8}
    recorded: {vllm_fa4: 1299.1}
    floor: 1.05
    target: 1.25
  E-fp8-decode-64:
    about: FP8 cache, 64 decodes over 8K keys, head size 64, 64/8 heads
    workload: step
    with: {requests: [[64, 1, 8192]], heads: 64, dim: 64, cache: fp8}
    recorded: {vllm_fa4: 189.2}
    floor: 0.95
    target: 1.03
  E-fp8-decode-256:
    about: FP8 cache, 64 decodes over 8K keys, head size 256, 16/2 heads
    workload: step
    with: {requests: [[64, 1, 8192]], heads: 16, kv_heads: 2, dim: 256, cache: fp8}
    recorded: {vllm_fa4: 179.1}
    floor: 0.93
    target: 1.00
  E-mla-one-request:
    about: MLA decode, 1 request of 32K keys, 16 heads
    workload: mla_decode
    with: {batch: 1, tokens: 1, keys: 32768, heads: 16}
    floor: 1.45
    target: 2.20
  E-mla-small-batch:
    about: MLA decode, 8 requests of 4K keys, 2 queries each, 64 heads
    workload: mla_decode
    with: {batch: 8, tokens: 2, keys: 4096, heads: 64}
    floor: 1.25
    target: 1.70
