# Tiles of the portable backward kernel. A block holds `held` keys and takes steps of `rows` queries, or holds that many
# queries and takes steps of `keys` keys. All fit the 99 KB of the smallest cards.
version: 1
tiles:
  - {when: {head_dim: 64}, held: 64, rows: 48, keys: 48}
  - {when: {head_dim: 128}, held: 128, rows: 32, keys: 32}
  - {when: {head_dim: 256}, held: 64, rows: 16, keys: 16}
