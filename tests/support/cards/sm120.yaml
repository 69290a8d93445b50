# A kernel for each set of tiles that SM 86, 89, 120 and 121 have and SM90 lacks, and for each format that changes shape.
version: 1

prefill:
  - matrix: &options
      dtype: bf16
      head_dim: [96, 192, 256]
      alibi: [false, true]
      softcapping: [false, true]
      return_softmax: [false, true]
      tree_mask: [false, true]
      beams: [false, true]
      ring: [false, true]
      quantized_output: [false, true]
  - matrix: &patterns
      <<: *options
      dtype: fp16
      head_dim: [128, 192/128, 512]
      chunks: [false, true]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
  - matrix: {<<: *options, head_dim: 128, kv_dtype: [fp8, nvfp4]}
  - matrix: {<<: *patterns, dtype: fp8, head_dim: [128, 256]}
  - matrix: {dtype: int8, head_dim: 128, sage: [false, true]}
  - matrix: {dtype: bf16, head_dim: 128, skip_softmax: true}

decode:
  - matrix: {<<: *options, head_dim: [64, 128, 256]}
  - matrix: {<<: *options, head_dim: 64, kv_dtype: nvfp4, rows: 32}
  - matrix: {<<: *options, head_dim: 256, kv_dtype: fp8}
  - matrix: {<<: *patterns, head_dim: 64, kv_dtype: nvfp4, rows: 16}
  - matrix: {<<: *patterns, head_dim: 512, kv_dtype: [same, nvfp4], key_blocks: [false, true]}

mla:
  - matrix: {dtype: bf16, kv_dtype: [same, fp8, packed]}
  - matrix: {dtype: bf16, shared_prefixes: true}
  - matrix: {dtype: fp16, latent_dim: 448, shared_prefixes: [false, true]}
  - matrix: {dtype: fp16, rope_dim: 0, shared_prefixes: [false, true]}
linear:
  matrix: {dtype: bf16, mixer: [gdn, kda, mamba2], key_dim: [128, 256]}
linear_step: {matrix: {}}
mla_schedule: {matrix: {}}
append_kv: {matrix: {dtype: bf16}}
sample: {matrix: {}}
