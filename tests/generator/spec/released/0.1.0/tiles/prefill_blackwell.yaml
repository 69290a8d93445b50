# Tiles of the blackwell prefill kernel. A kernel takes the first row whose `when` holds for all that it serves.
# What has no row here runs on the portable back end. Tensor memory fixes the rows at 128.
version: 1
tiles:
  - {when: {head_dim: [64, 128], variant: none}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {head_dim: 192/128, variant: none}, rows: 128, keys: 128, query_stages: 1, key_stages: 2}
