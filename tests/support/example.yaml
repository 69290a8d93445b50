version: 1
prefill:
  matrix:
    sm: [90, 100]
    dtype: [fp16, bf16]
    head_dim: [64, 128, 256]
    layout: [packed_qkv, contiguous_q_kv, q_paged_kv, separate_q_k_v]
    alibi: [false, true]
    softcapping: [false, true]
    return_softmax: [false, true]
  exclude:
    - {when: {dtype: fp16, head_dim: 256}, why: no model of ours needs it}
  specialize: [alibi, softcapping]
