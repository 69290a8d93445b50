# A kernel for each set of tiles that SM 80 and 87 have, and that neither SM90 nor sm120.yaml has.
version: 1

prefill:
  - matrix: &options
      dtype: bf16
      head_dim: 256
      kv_dtype: nvfp4
      alibi: [false, true]
      softcapping: [false, true]
      return_softmax: [false, true]
      tree_mask: [false, true]
      beams: [false, true]
      ring: [false, true]
      quantized_output: [false, true]
  - matrix: &patterns
      <<: *options
      kv_dtype: same
      chunks: [false, true]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
  - matrix: {dtype: fp8, head_dim: 256, sage: [false, true]}
  - matrix: {dtype: fp16, head_dim: 256, skip_softmax: true}

decode:
  - matrix: {<<: *options, head_dim: [64, 256], kv_dtype: same, rows: 16}
  - matrix: {<<: *options, head_dim: 128, kv_dtype: same, rows: 32}
  - matrix: {<<: *options, head_dim: 128, kv_dtype: [fp8, nvfp4], rows: 16}
  - matrix: {<<: *options, head_dim: 64, rows: 16}
  - matrix: {<<: *patterns, head_dim: 512, kv_dtype: [same, fp8], key_blocks: [false, true]}

backward: {matrix: {dtype: bf16, head_dim: 256}}
