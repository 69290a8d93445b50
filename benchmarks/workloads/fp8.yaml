# 8-bit attention and skip-softmax. `workload` names a function of fp8.py; attention.yaml describes the fields.
rows:
  F1:
    about: FP8, 1 prompt of 16K
    workload: prefill
    with: &f1 {batch: 1, tokens: 16384}
    recorded: {fa3: 2150.5}
    floor: 0.85
    target: 1.00
  F2:
    about: FP8, 2 prompts of 8K, no mask, head size 256, 16/16 heads
    workload: prefill
    with: &f2 {batch: 2, tokens: 8192, heads: 16, kv_heads: 16, dim: 256, causal: false}
    recorded: {fa3: 1739.7}
    floor: 0.75
    target: 0.95
  F3:
    about: Fast FP8, 1 prompt of 16K
    workload: prefill
    with: {<<: *f1, fast: true}
    recorded: {fa3: 2150.5}
    target: 1.03
  F4:
    about: Fast FP8, 2 prompts of 8K, no mask, head size 256, 16/16 heads
    workload: prefill
    with: {<<: *f2, fast: true}
    recorded: {fa3: 1739.7}
    target: 1.03
  F5:
    about: Sage in INT8, quantising included, 1 prompt of 16K
    workload: sage
    with: *f1
  F6:
    about: Sage's quantising alone, 1 prompt of 16K
    workload: quantize
    with: *f1
  F7:
    about: FP8 queries and cache, decode of 64 requests of 4K keys
    workload: decode
    with: {batch: 64, keys: 4096}
  SK1:
    about: Skip-softmax in prefill, on real activations
    workload: skipping_prefill
    with: {factor: 100, batch: 8, dim: 128}
  SK2:
    about: Skip-softmax in decode, on real activations
    workload: skipping_decode
    with: {factor: 100, batch: 256, dim: 128}
  SK3:
    about: Skip-softmax that skips nothing, 1 prompt of 16K of random data
    workload: skipping_nothing
    with: *f1
    floor: 0.98
