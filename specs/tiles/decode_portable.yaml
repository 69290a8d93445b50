# Tiles of the decode kernel. A kernel takes the first row whose `when` holds for all that it serves.
version: 1
tiles:
  - {when: {head_dim: 64, rows: 16}, warps: 4, key_stages: 4, blocks_per_sm: 3}
  - {when: {head_dim: 64}, warps: 4, key_stages: 4, blocks_per_sm: 2}
  - {when: {head_dim: 128, rows: 16}, warps: 4, key_stages: 2, blocks_per_sm: 3}
  - {when: {head_dim: 128}, warps: 4, key_stages: 2, blocks_per_sm: 2}
  - {when: {head_dim: 256}, warps: 2, key_stages: 2, blocks_per_sm: 3}
