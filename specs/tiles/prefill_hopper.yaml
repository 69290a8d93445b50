# Tiles of the hopper prefill kernel. A kernel takes the first row whose `when` holds for all that it serves.
# The head sizes named here are the ones that are compiled.
version: 1
tiles:
  - {when: {head_dim: 64, loader: tma}, rows: 192, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 64}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 96, kv_dtype: same}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 128}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 192/128, kv_dtype: same, tree_mask: false}, rows: 128, keys: 128, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 192, kv_dtype: same, tree_mask: false}, rows: 128, keys: 96, query_stages: 1, key_stages: 2}
  - {when: {head_dim: [192/128, 192], kv_dtype: same}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 256, kv_dtype: same, tree_mask: false}, rows: 128, keys: 80, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 256}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
