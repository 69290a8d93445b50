# Tiles of the hopper prefill kernel. A kernel takes the first row whose `when` holds for all that it serves.
# The head sizes named here are the ones that are compiled.
version: 1
tiles:
  # Widening a quantised cache overlaps the next copy, which takes a third stage.
  - {when: {head_dim: 128, kv_dtype: nvfp4}, rows: 128, keys: 96, query_stages: 1, key_stages: 3}
  - {when: {head_dim: [64, 128], kv_dtype: [fp8, int8, nvfp4]}, rows: 128, keys: 128, query_stages: 1, key_stages: 3}
  - {when: {head_dim: 256, kv_dtype: [fp8, int8, nvfp4]}, rows: 128, keys: 48, query_stages: 1, key_stages: 3}
  # A third consumer hides the softmax at size 64, but leaves too few registers for gathering.
  - {when: {head_dim: 64, loader: tma}, rows: 192, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: [64, 96, 128], kv_dtype: same}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 192/128, kv_dtype: same, tree_mask: false}, rows: 128, keys: 128, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 192, kv_dtype: same, tree_mask: false}, rows: 128, keys: 96, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 256, kv_dtype: same, tree_mask: false}, rows: 128, keys: 80, query_stages: 1, key_stages: 2}
  # With the rare options, more keys would spill.
  - {when: {head_dim: [192/128, 192, 256], kv_dtype: same}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
