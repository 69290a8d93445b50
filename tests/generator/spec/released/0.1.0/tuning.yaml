# Written by gen-kernels tune.
version: 1
kernels:
  - kernel: decode_sm120_portable_d128_bf16_kv_same_rows16
    tiles: {warps: 2, key_stages: 2, blocks_per_sm: 2}
    note: "1.05x on a card"
  - kernel: decode_sm80_portable_d128_bf16_kv_same_rows16
    tiles: {warps: 2, key_stages: 2, blocks_per_sm: 2}
    note: "1.05x on a card"
  - kernel: decode_sm86_portable_d128_bf16_kv_same_rows16
    tiles: {warps: 2, key_stages: 2, blocks_per_sm: 2}
    note: "1.05x on a card"
  - kernel: decode_sm90_portable_d128_bf16_kv_same_rows16_no_alibi_no_softcapping_lean
    tiles: {warps: 2, key_stages: 2, blocks_per_sm: 2}
    note: "1.05x on a card"
  - kernel: prefill_sm120_portable_d128_bf16_kv_same_no_alibi_no_softcapping_lean
    tiles: {rows: 64, keys: 48}
    note: "1.05x on a card"
  - kernel: prefill_sm80_portable_d128_bf16_kv_same_no_alibi_no_softcapping_lean
    tiles: {rows: 64, keys: 48}
    note: "1.05x on a card"
  - kernel: prefill_sm86_portable_d128_bf16_kv_same_no_alibi_no_softcapping_lean
    tiles: {rows: 64, keys: 48}
    note: "1.05x on a card"
  - kernel: prefill_sm90_hopper_tma_d128_bf16_kv_same_alibi_no_softcapping
    tiles: {rows: 128, keys: 112, query_stages: 2, key_stages: 2}
    note: "1.05x on a card"
