# Tiles of the decode kernel. A kernel takes the first row whose `when` holds for all that it serves.
# An SM that has no room for `blocks_per_sm` runs as many as fit.
version: 1
tiles:
  - {when: {head_dim: 128, skip_softmax: true}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 128, rows: 32, kv_dtype: fp8, sm: 90}, warps: 4, key_stages: 3, blocks_per_sm: 2}
  # Short keys of size 64 are bound by latency, which more blocks hide. A fourth leaves no registers for masks,
  # biases or a variant.
  - {when: {<<: &plain_64 {head_dim: 64, rows: 16, sm: 90, custom_mask: false, bias: false, distance_bias: false,
                           key_blocks: false, skip_softmax: false, variant: none}, kv_dtype: same, dtype: [fp16, bf16]},
     warps: 4, key_stages: 2, blocks_per_sm: 4}
  - {when: {head_dim: 64, rows: 16, kv_dtype: same, dtype: [fp16, bf16], sm: 90}, warps: 4, key_stages: 3, blocks_per_sm: 2}
  # Fewer, larger blocks leave fewer partial results to combine, which matters most with 32 rows.
  - {when: {head_dim: 128, rows: 32, sm: [90, 100, 103]}, warps: 8, key_stages: 2, blocks_per_sm: 1}
  # In 100 KB of shared memory, a second block hides more than deeper stages would.
  - {when: {head_dim: 128, sm: &small [86, 89, 120, 121]}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  # On an H100, a quantised cache of size 128 is 2 to 8% faster without a third stage.
  - {when: {head_dim: 128, rows: 16, sm: 90, kv_dtype: [fp8, int8, nvfp4], custom_mask: false, variant: none},
     warps: 4, key_stages: 2, blocks_per_sm: 3}
  # Quantised keys take more warps to hide their widening, and more stages to keep as many bytes in flight.
  - {when: {<<: *plain_64, kv_dtype: [fp8, int8, nvfp4]}, warps: 4, key_stages: 4, blocks_per_sm: 4}
  - {when: {<<: *plain_64, dtype: [fp8, int8]}, warps: 4, key_stages: 4, blocks_per_sm: 4}
  - {when: {head_dim: [64, 128], rows: 16, kv_dtype: [fp8, int8]}, warps: 4, key_stages: 3, blocks_per_sm: 3}
  - {when: {head_dim: [64, 128], rows: 16, kv_dtype: nvfp4, custom_mask: false, variant: none},
     warps: 4, key_stages: 3, blocks_per_sm: 3}
  - {when: {head_dim: [64, 128], rows: 16, dtype: [fp8, int8]}, warps: 4, key_stages: 3, blocks_per_sm: 3}
  - {when: {head_dim: 256, kv_dtype: [fp8, int8, nvfp4]}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 256, dtype: [fp8, int8]}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 64, sm: *small}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 64}, warps: 4, key_stages: 4, blocks_per_sm: 2}
  - {when: {head_dim: 128}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 256}, warps: 2, key_stages: 2, blocks_per_sm: 3}
  # Four warps divide the channels of each step.
  - {when: {head_dim: 512, kv_dtype: [fp8, int8, nvfp4]}, warps: 4, key_stages: 4, blocks_per_sm: 2}
  - {when: {head_dim: 512}, warps: 4, key_stages: 2, blocks_per_sm: 2}
