# Tiles of the hopper backward kernel. A block holds 128 keys, or 64 at size 256, and takes steps of `rows` queries. Where dQ has a pass of
# its own, a block holds 128 queries and takes steps of `keys` keys.
# A kernel takes the first row whose `when` holds for all that it serves.
version: 1
tiles:
  - {when: &lean {head_dim: 64, alibi: false, softcapping: false, dropout: false, key_ranges: false, custom_mask: false,
                  bias: false, distance_bias: false},
     rows: 128, keys: 128, stages: 2}
  - {when: {<<: *lean, head_dim: 128}, rows: 64, keys: 64, stages: 3}
  - {when: &plain {head_dim: 64, key_ranges: false, custom_mask: false, bias: false, distance_bias: false},
     rows: 96, keys: 96, stages: 3}
  - {when: {<<: *plain, head_dim: 128}, rows: 64, keys: 64, stages: 3}
  - {when: {<<: *lean, head_dim: 192/128}, rows: 48, keys: 64, stages: 3}
  - {when: {<<: *plain, head_dim: 192/128}, rows: 32, keys: 64, stages: 3}
  - {when: {head_dim: 64}, rows: 64, keys: 64, stages: 3}
  - {when: {head_dim: 128}, rows: 48, keys: 64, stages: 3}
  - {when: {<<: *plain, head_dim: 256}, rows: 64, keys: 48, stages: 2}
  - {when: {head_dim: 256}, rows: 48, keys: 48, stages: 2}
