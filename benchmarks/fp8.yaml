# 8-bit attention and skip-softmax. `workload` names a function of fp8.py; rows.yaml describes the fields.
rows:
  F1:
    about: P2 in FP8
    workload: prefill
    with: &f1 {batch: 1, tokens: 16384}
    recorded: {fa3: 2150.5}
    floor: 0.85
    target: 1.00
  F2:
    about: 2 x 8K FP8, full, size 256, 16/16
    workload: prefill
    with: &f2 {batch: 2, tokens: 8192, heads: 16, kv_heads: 16, dim: 256, causal: false}
    recorded: {fa3: 1739.7}
    floor: 0.75
    target: 0.95
  F3:
    about: F1 with fast_fp8
    workload: prefill
    with: {<<: *f1, fast: true}
    recorded: {fa3: 2150.5}
    target: 1.03
  F4:
    about: F2 with fast_fp8
    workload: prefill
    with: {<<: *f2, fast: true}
    recorded: {fa3: 1739.7}
    target: 1.03
  F5:
    about: P2 with Sage in INT8, quantising included, against bf16
    workload: sage
    with: *f1
  F6:
    about: sage_quantize of F5, against a copy of as many bytes
    workload: quantize
    with: *f1
  F7:
    about: D1 with FP8 queries, against 16-bit queries on the same cache
    workload: decode
    with: {batch: 64, keys: 4096}
  SK1:
    about: Skip-softmax in prefill, on real activations, against none
    workload: skipping_prefill
    with: {factor: 100, batch: 8, dim: 128}
  SK2:
    about: Skip-softmax in decode, on real activations, against none
    workload: skipping_decode
    with: {factor: 100, batch: 256, dim: 128}
