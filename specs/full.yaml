# Every feature with every other, at every head size, and kernels of their own for each mask and bias.
version: 1

prefill:
  - matrix: &everything
      dtype: [fp16, bf16, fp8, int8]
      head_dim: &every_size
                [8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168, 176, 184,
                 192, 200, 208, 216, 224, 232, 240, 248, 256, 264, 272, 280, 288, 296, 304, 312, 320, 328, 336, 344,
                 352, 360, 368, 376, 384, 392, 400, 408, 416, 424, 432, 440, 448, 456, 464, 472, 480, 488, 496, 504,
                 512, {qk: 192, v: 128}]
      kv_dtype: [same, fp8, int8, nvfp4]
      layout: [packed_qkv, contiguous_q_kv, q_paged_kv, separate_q_k_v]
      mask: [full, causal, window]
      alibi: [false, true]
      softcapping: [false, true]
      return_softmax: [false, true]
      sinks: [false, true]
      tree_mask: [false, true]
      beams: [false, true]
      ring: [false, true]
      quantized_output: [false, true]
      chunks: [false, true]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
      token_sinks: [false, true]
      fast_fp8: [false, true]
    specialize:
      - {kv_dtype: same, alibi: false, softcapping: false, head_dim: 128, chunks: true}
      - {kv_dtype: same, alibi: false, softcapping: false, head_dim: [128, 256], key_ranges: true}
      - {kv_dtype: same, alibi: false, softcapping: false, head_dim: [64, 128], custom_mask: true}
      - {kv_dtype: same, alibi: false, softcapping: false, head_dim: [64, 128], bias: true}
      - {dtype: [fp16, bf16], kv_dtype: same, alibi: false, softcapping: false, head_dim: 64, distance_bias: true}
      - {sm: 90, kv_dtype: same, alibi: false, softcapping: false, head_dim: 512}
  # Calls with no mask or bias get kernels without that code.
  - matrix: &plain
      <<: *everything
      chunks: false
      key_ranges: false
      custom_mask: false
      bias: false
      distance_bias: false
      token_sinks: false
    specialize:
      - {kv_dtype: same, alibi: false, softcapping: false}
      - {kv_dtype: same, alibi: true, softcapping: false, head_dim: 128}
      - {dtype: [fp16, bf16], kv_dtype: same, alibi: false, softcapping: true, head_dim: 256}
  - matrix: {<<: *everything, key_blocks: true}
  - matrix: {<<: *plain, custom_mask: true, fine_mask: true}
    specialize: [alibi, softcapping, chunks, key_ranges, custom_mask, bias, distance_bias, token_sinks]
  # The engines' chunks and image spans in FP8, without the code for other masks and biases.
  - matrix: &fp8_cache_ranges
      dtype: [fp16, bf16]
      head_dim: [128, 256, 512]
      kv_dtype: fp8
      tree_mask: [false, true]
      chunks: [false, true]
      key_ranges: [false, true]
    specialize: [custom_mask, bias, distance_bias]
  - matrix: &fp8_ranges {<<: *fp8_cache_ranges, dtype: fp8, head_dim: 256, kv_dtype: same}
    specialize: [custom_mask, bias, distance_bias]
  - matrix:
      <<: *everything
      dtype: [fp8, int8]
      sage: true
      skip_softmax: [false, true]
    specialize:
      - {head_dim: 128, alibi: false, softcapping: false, sage: true}
      - {sm: 90, dtype: int8, head_dim: 64, alibi: false, softcapping: false, sage: true, skip_softmax: false}
  - matrix: &skipping
      <<: *everything
      skip_softmax: true
    specialize:
      - {kv_dtype: same, alibi: false, softcapping: false, head_dim: 128, skip_softmax: true}
  - matrix:
      <<: *everything
      dropout: true

backward:
  - matrix: &gradients
      dtype: [fp16, bf16]
      head_dim: *every_size
      alibi: [false, true]
      softcapping: [false, true]
      dropout: [false, true]
    specialize: {alibi: false, softcapping: false}
  - matrix:
      <<: *gradients
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
bias_gradients: {matrix: {dtype: [fp16, bf16]}}
merge_gradients: {matrix: {}}

decode:
  - matrix:
      <<: *everything
      key_blocks: [false, true]
    specialize:
      - {kv_dtype: [same, fp8], alibi: false, softcapping: false, head_dim: 128, key_blocks: true}
  - matrix: *plain
    specialize:
      - {kv_dtype: [same, fp8], alibi: false, softcapping: false, head_dim: 128}
      - {sm: 90, dtype: bf16, kv_dtype: nvfp4, rows: 16, alibi: false, softcapping: false, head_dim: 128}
      - {sm: 90, dtype: bf16, kv_dtype: fp8, rows: 16, alibi: false, softcapping: false, head_dim: 64}
  - matrix: {dtype: bf16, head_dim: 128, kv_dtype: fp8, layout: q_paged_kv, rows: 16, key_blocks: true}
    specialize: [alibi, softcapping, chunks, key_ranges, custom_mask, bias, distance_bias, key_blocks]
  - matrix: {<<: *fp8_cache_ranges, rows: 16}
    specialize: [custom_mask, bias, distance_bias, key_blocks]
  - matrix: *fp8_ranges
    specialize: [custom_mask, bias, distance_bias, key_blocks]
  - matrix:
      <<: *skipping
      key_blocks: [false, true]
  - matrix:
      <<: *plain
      dtype: [fp16, bf16, fp8]
      head_dim: 128
      kv_dtype: same
      skip_softmax: true

agenda: {matrix: {}}
shared_prefixes: {matrix: {}}
query_lists: {matrix: {dtype: [fp16, bf16], kv_dtype: [same, fp8, int8, nvfp4]}}
append_kv: {matrix: {dtype: [fp16, bf16]}}
merge: {matrix: {}}
move_kv: {matrix: {}}
sage_quantize: {matrix: {}}

mla:
  matrix: {dtype: [fp16, bf16], kv_dtype: [same, fp8, packed, packed_v4, packed_v41],
           latent_dim: [256, 448, 512], rope_dim: [0, 64], shared_prefixes: [false, true]}
mla_schedule: {matrix: {}}
mla_cache: {matrix: {dtype: [fp16, bf16]}}
indexer: {matrix: {format: [fp8, fp4]}}
index_cache: {matrix: {}}
topk: {matrix: {}}
gapped_gemm: {matrix: {}}
compress_kv: {matrix: {}}

linear:
  matrix: {dtype: [fp16, bf16], mixer: [gdn, kda, mamba2], key_dim: [128, 256]}
linear_step: {matrix: {}}
causal_conv: {matrix: {}}
gated_norm: {matrix: {}}

sample: {matrix: {}}
decoder: {matrix: {}}
beam_search: {matrix: {}}
buffers: {matrix: {}}
