# What most deployments need, for the SMs given by --sm or those of the visible GPUs. full.yaml adds the other masks,
# biases and sizes on quantised caches, and has FP8 and skip-softmax with everything.
version: 1

prefill:
  - matrix: &everyday
      dtype: [fp16, bf16]
      head_dim: [16, 24, 32, 40, 48, 56, 64, 72, 80, 88, 96, 104, 112, 120, 128, 136, 144, 152, 160, 168, 176, 184,
                 192, 200, 208, 216, 224, 232, 240, 248, 256, {qk: 192, v: 128}]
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
    specialize:
      - {sm: [80, 86, 87, 89, 103, 120, 121], kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 90, dtype: bf16, kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 90, head_dim: [32, 64, 96, 128, 256], kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 100, head_dim: [64, 128], kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 100, head_dim: [256, 192/128], dtype: bf16, kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 90, kv_dtype: same, head_dim: 128, alibi: true, softcapping: false}
      - {sm: 90, dtype: bf16, kv_dtype: same, head_dim: 256, alibi: false, softcapping: true}
  # Masks and biases, and size 512. These kernels also serve smaller sizes and the options above.
  - matrix: &patterns
      dtype: [fp16, bf16]
      head_dim: [128, 256, 512]
      sinks: false
      tree_mask: [false, true]
      ring: [false, true]
      chunks: [false, true]
      key_ranges: [false, true]
      custom_mask: [false, true]
      bias: [false, true]
      distance_bias: [false, true]
      token_sinks: [false, true]
    specialize:
      - {sm: 90, dtype: bf16, kv_dtype: same, head_dim: 128, alibi: false, softcapping: false, custom_mask: true}
      - {sm: 90, dtype: bf16, kv_dtype: same, head_dim: 512, alibi: false, softcapping: false}
  # Encoders, such as T5.
  - matrix: {<<: *patterns, head_dim: 64, layout: &unpaged [packed_qkv, contiguous_q_kv, separate_q_k_v]}
    specialize:
      - {sm: 90, dtype: bf16, alibi: false, softcapping: false, distance_bias: true}
  # Video models' blocks of 64.
  - matrix: {dtype: bf16, head_dim: 128, layout: *unpaged, return_softmax: [false, true], custom_mask: true, fine_mask: true}
    specialize: [alibi, softcapping, chunks, key_ranges, custom_mask, bias, distance_bias, token_sinks]
  - matrix:
      dtype: bf16
      head_dim: 128
      layout: q_paged_kv
      softcapping: [false, true]
      return_softmax: [false, true]
      quantized_output: [false, true]
      chunks: [false, true]
      token_sinks: [false, true]
      key_blocks: true
  # What the engines ask of an FP8 cache: chunks (Llama 4), image spans (Gemma 3) and size 512 (Gemma 4).
  - matrix: &fp8_cache_ranges
      dtype: [fp16, bf16]
      head_dim: [128, 256, 512]
      kv_dtype: fp8
      tree_mask: [false, true]
      chunks: [false, true]
      key_ranges: [false, true]
    specialize: [custom_mask, bias, distance_bias]
  - matrix: &fp8
      <<: *everyday
      dtype: fp8
      kv_dtype: same
      fast_fp8: [false, true]
    specialize:
      - {sm: 90, head_dim: [64, 128, 256], alibi: false, softcapping: false}
  - matrix: &fp8_patterns
      <<: *patterns
      dtype: fp8
      head_dim: 128
  - matrix: &fp8_ranges
      <<: *fp8_cache_ranges
      dtype: fp8
      head_dim: 256
      kv_dtype: same
    specialize: [custom_mask, bias, distance_bias]
  - matrix: &sage
      dtype: [fp8, int8]
      head_dim: 128
      layout: separate_q_k_v
      return_softmax: [false, true]
      fast_fp8: [false, true]
      sage: [false, true]
    specialize:
      - {sm: 90, alibi: false, softcapping: false, sage: true}
  - matrix: {<<: *sage, dtype: fp8, head_dim: 64}
  - matrix: {<<: *sage, dtype: int8, head_dim: 64, sage: true}
    specialize:
      - {sm: 90, alibi: false, softcapping: false, sage: true}
  - matrix: &skipping
      dtype: [fp16, bf16, fp8]
      head_dim: 128
      return_softmax: [false, true]
      skip_softmax: true
    specialize:
      - {sm: 90, alibi: false, softcapping: false, skip_softmax: true}

decode:
  - matrix: *everyday
    specialize:
      - {sm: 90, head_dim: 128, kv_dtype: same, alibi: false, softcapping: false}
      - {sm: 90, head_dim: 128, kv_dtype: fp8, alibi: false, softcapping: false}
      - {sm: 90, head_dim: 64, dtype: bf16, kv_dtype: fp8, rows: 16, alibi: false, softcapping: false}
      - {sm: 90, head_dim: 128, dtype: bf16, kv_dtype: nvfp4, rows: 16, alibi: false, softcapping: false}
  - matrix:
      <<: *patterns
      key_blocks: [false, true]
  - matrix: {<<: *patterns, head_dim: 64, key_blocks: [false, true], rows: 16}
  - matrix: {<<: *fp8_cache_ranges, rows: 16}
    specialize: [custom_mask, bias, distance_bias, key_blocks]
  # MiniMax-M3 over an FP8 cache.
  - matrix: {dtype: bf16, head_dim: 128, kv_dtype: fp8, layout: q_paged_kv, rows: 16, key_blocks: true}
    specialize: [alibi, softcapping, chunks, key_ranges, custom_mask, bias, distance_bias, key_blocks]
  - matrix: *fp8
  - matrix: {<<: *fp8_patterns, rows: 16}
  - matrix: *fp8_ranges
    specialize: [custom_mask, bias, distance_bias, key_blocks]
  - matrix: *skipping

agenda: {matrix: {}}
shared_prefixes: {matrix: {}}
query_lists: {matrix: {dtype: bf16}}
append_kv: {matrix: {dtype: [fp16, bf16]}}
merge: {matrix: {}}
move_kv: {matrix: {}}
sage_quantize: {matrix: {}}

mla:
  - matrix: {dtype: [fp16, bf16], kv_dtype: [same, fp8, packed], latent_dim: [256, 448, 512], rope_dim: [0, 64]}
  - matrix: {dtype: bf16, shared_prefixes: true}
  - matrix: {dtype: bf16, kv_dtype: [packed_v4, packed_v41], rope_dim: 0}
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
