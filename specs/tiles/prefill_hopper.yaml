# Tiles of the hopper prefill kernel. A kernel takes the first row whose `when` holds for all that it serves.
# The head sizes named here are the ones that are compiled.
version: 1
tiles:
  # Two blocks share a multiprocessor, and each follows its own row of a mask.
  - {when: {fine_mask: true, head_dim: [64, 128]}, rows: 64, keys: 64, query_stages: 1, key_stages: 2}
  # Skip-softmax has the tiles of the plain kernels, but leaves few registers for masks and biases.
  - when: {skip_softmax: true, dtype: fp8, head_dim: 128, loader: tma, alibi: false, softcapping: false, sage: false,
           tree_mask: false, custom_mask: false, bias: false, distance_bias: false, variant: none}
    rows: 128
    keys: 256
    query_stages: 2
    key_stages: 2
  - {when: {skip_softmax: true, head_dim: [64, 128], kv_dtype: same, custom_mask: false, variant: none},
     rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {skip_softmax: true, head_dim: [64, 128]}, rows: 128, keys: 64, query_stages: 1, key_stages: 3}
  - {when: {skip_softmax: true, head_dim: 256, dtype: [fp16, bf16]}, rows: 64, keys: 48, query_stages: 1, key_stages: 3}
  - {when: {skip_softmax: true, head_dim: 512/256}, rows: 64, keys: 32, query_stages: 1, key_stages: 2}
  # Dropout's hash leaves no registers for a third consumer.
  - {when: {dropout: true, head_dim: 64}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  # 8-bit kernels. Wide steps spread the fixed cost of each, but leave no registers for options.
  - when: &plain {dtype: &narrow [fp8, int8], head_dim: [64, 128], loader: tma, alibi: false, softcapping: false,
                  tree_mask: false, custom_mask: false, bias: false, distance_bias: false, variant: none}
    rows: 128
    keys: 256
    query_stages: 2
    key_stages: 2
  - {when: {dtype: *narrow, head_dim: [64, 128, 192/128]}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {<<: *plain, head_dim: 256, sage: false}, rows: 128, keys: 128, query_stages: 1, key_stages: 2}
  - {when: {<<: *plain, head_dim: 256, loader: gather, dtype: fp8, beams: false, ring: false, chunks: false, key_ranges: false},
     rows: 128, keys: 128, query_stages: 1, key_stages: 2}
  - {when: {dtype: *narrow, head_dim: 256, custom_mask: false}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - {when: {dtype: *narrow, head_dim: 256}, rows: 64, keys: 64, query_stages: 2, key_stages: 2}
  # A heavy variant needs the registers that more keys would take.
  - {when: {head_dim: [64, 128], variant: heavy, custom_mask: false}, rows: 128, keys: 64, query_stages: 1, key_stages: 3}
  - {when: {head_dim: [64, 128, 256], variant: heavy}, rows: 128, keys: 48, query_stages: 1, key_stages: 3}
  - {when: {head_dim: 96, dtype: &wide [fp16, bf16], kv_dtype: same, variant: heavy}, rows: 128, keys: 64, query_stages: 1, key_stages: 3}
  - {when: {head_dim: [192/128, 192], dtype: *wide, kv_dtype: same, variant: heavy}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - when: &lean {head_dim: 192/128, dtype: *wide, kv_dtype: same, tree_mask: false, custom_mask: false, bias: false}
    rows: 128
    keys: 128
    query_stages: 1
    key_stages: 2
  - {when: {<<: *lean, head_dim: 192, dtype: bf16, loader: tma, alibi: false, softcapping: false, variant: none},
     rows: 128, keys: 80, query_stages: 1, key_stages: 2}
  - {when: {<<: *lean, head_dim: 192}, rows: 128, keys: 96, query_stages: 1, key_stages: 2}
  - {when: {<<: *lean, head_dim: 256}, rows: 128, keys: 80, query_stages: 1, key_stages: 2}
  # Sizes that only the plainest unpaged kernels have. At 32, much of a tile's time is its fixed cost.
  - when: &plainest {<<: *lean, head_dim: 32, loader: tma, alibi: false, softcapping: false, chunks: false,
                     key_ranges: false, distance_bias: false, token_sinks: false, dropout: false, variant: none}
    rows: 256
    keys: 64
    query_stages: 2
    key_stages: 4
  - {when: {<<: *plainest, head_dim: 80, dtype: bf16}, rows: 192, keys: 112, query_stages: 2, key_stages: 2}
  # A third consumer hides the softmax at size 64, but leaves too few registers for masks or biases.
  - {when: {<<: *lean, head_dim: 64, loader: tma, distance_bias: false, variant: [none, light]},
     rows: 192, keys: 128, query_stages: 2, key_stages: 2}
  - {when: {<<: *plainest, head_dim: 64, distance_bias: true}, rows: 192, keys: 96, query_stages: 1, key_stages: 4}
  - when: {<<: *lean, head_dim: 64, loader: gather, distance_bias: false, alibi: false, softcapping: false,
           beams: false, ring: false, chunks: false, key_ranges: false, variant: none}
    rows: 192
    keys: 96
    query_stages: 2
    key_stages: 4
  - {when: {<<: *lean, head_dim: 64, loader: gather, distance_bias: false}, rows: 128, keys: 128, query_stages: 2, key_stages: 3}
  - {when: {head_dim: [64, 128], kv_dtype: same}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  # With masks and biases at run time it would spill, so those calls take size 128.
  - {when: {head_dim: 96, dtype: *wide, kv_dtype: same, custom_mask: false}, rows: 128, keys: 128, query_stages: 2, key_stages: 2}
  # With the rare options, more keys would spill.
  - {when: {head_dim: [192/128, 192], dtype: *wide, kv_dtype: same}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 256, loader: tma}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  # Widening a quantised cache overlaps the next copy, which takes a third stage.
  - {when: {head_dim: [64, 128], kv_dtype: [fp8, int8], custom_mask: false}, rows: 128, keys: 128, query_stages: 1, key_stages: 3}
  - {when: {head_dim: [64, 128], custom_mask: false}, rows: 128, keys: 96, query_stages: 1, key_stages: 3}
  - {when: {head_dim: [64, 128]}, rows: 128, keys: 64, query_stages: 1, key_stages: 3}
  - {when: {head_dim: 256}, rows: 128, keys: 48, query_stages: 1, key_stages: 3}
  # Size 512 takes a pair of blocks. Size 512/256 is launched for each half of V, and computes the scores twice.
  - {when: {head_dim: 512/256, kv_dtype: [fp8, int8, nvfp4]}, rows: 128, keys: 32, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 512/256, variant: heavy}, rows: 128, keys: 32, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 512, loader: tma}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - {when: {<<: *lean, head_dim: 512}, rows: 128, keys: 64, query_stages: 1, key_stages: 2}
  - {when: {head_dim: 512}, rows: 128, keys: 48, query_stages: 1, key_stages: 2}
