# The default spec, with the backward pass and dropout, so that one library both samples and trains.
version: 1
extend: default

backward:
  - matrix:
      dtype: [fp16, bf16]
      head_dim: [64, 128, 192/128, 256]
      alibi: [false, true]
      softcapping: [false, true]
      dropout: [false, true]
    specialize:
      - {head_dim: [64, 128], alibi: false, softcapping: false}
      - {sm: 90, head_dim: [192/128, 256], dtype: bf16, alibi: false, softcapping: false}
  - matrix:
      dtype: [fp16, bf16]
      head_dim: [64, 128, 256]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]

bias_gradients: {matrix: {dtype: [fp16, bf16]}}
merge_gradients: {matrix: {}}

prefill:
  - matrix:
      dtype: [fp16, bf16]
      head_dim: [64, 128, 256]
      layout: &unpaged [packed_qkv, contiguous_q_kv, separate_q_k_v]
      return_softmax: [false, true]
      dropout: true
      chunks: [false, true]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
    specialize:
      - {head_dim: [64, 128], alibi: false, softcapping: false, dropout: true}
