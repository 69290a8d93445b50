# Tiles of the decode kernel. A kernel takes the first row whose `when` holds for all that it serves.
version: 1
tiles:
  - {when: {head_dim: [64, 128]}, keys: 64, key_stages: 2}
  - {when: {head_dim: 256}, keys: 32, key_stages: 2}
