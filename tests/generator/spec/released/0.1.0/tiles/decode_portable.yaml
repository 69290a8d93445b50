# Tiles of the decode kernel. A kernel takes the first row whose `when` holds for all that it serves.
version: 1
tiles:
  - {when: {head_dim: 128, skip_softmax: true}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 128, rows: 32, kv_dtype: fp8, sm: 90}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 64, rows: 16, kv_dtype: same, dtype: [fp16, bf16], sm: 90}, warps: 4, key_stages: 3, blocks_per_sm: 2}
  # Fewer, larger blocks leave fewer partial results to combine, which matters most with 32 rows.
  - {when: {head_dim: 128, rows: 32, sm: [90, 100, 103]}, warps: 8, key_stages: 2, blocks_per_sm: 1}
  # Widening a quantised cache takes more warps to hide.
  - {when: {head_dim: [64, 128], rows: 16, kv_dtype: [fp8, int8, nvfp4]}, warps: 4, key_stages: 2, blocks_per_sm: 3}
  - {when: {head_dim: [64, 128], rows: 16, dtype: [fp8, int8]}, warps: 4, key_stages: 2, blocks_per_sm: 3}
  - {when: {head_dim: 64}, warps: 4, key_stages: 4, blocks_per_sm: 2}
  - {when: {head_dim: 128}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 256}, warps: 2, key_stages: 2, blocks_per_sm: 3}
  - {when: {head_dim: 512/256}, warps: 1, key_stages: 2, blocks_per_sm: 3}
