# Tiles of the portable prefill kernel. Two blocks share a multiprocessor wherever they fit.
# A kernel takes the first row whose `when` holds for all that it serves.
version: 1
tiles:
  - {when: {fine_mask: true, head_dim: [64, 128]}, rows: 64, keys: 64}
  # With 100 KB or 164 KB of shared memory, smaller tiles let a second block multiply during the first's softmax.
  # At larger sizes that would take steps of 16 keys, so those keep one block.
  - {when: {sm: &small [86, 89, 120, 121], head_dim: 96, dtype: &wide [fp16, bf16], kv_dtype: same, skip_softmax: false},
     rows: 64, keys: 48}
  - {when: {sm: *small, head_dim: 128}, rows: 64, keys: 48}
  - {when: {sm: *small, head_dim: 192/128, dtype: *wide, kv_dtype: same}, rows: 64, keys: 32}
  - {when: {sm: [80, 87], head_dim: 256}, rows: 64, keys: 32}
  - {when: {head_dim: 64}, rows: 128, keys: 64}
  - {when: {head_dim: 96, dtype: *wide, kv_dtype: same, skip_softmax: false}, rows: 128, keys: 64}
  # A heavy variant needs the registers that more rows would take.
  - {when: {head_dim: 128, variant: heavy}, rows: 64, keys: 64}
  - {when: {head_dim: 128, dtype: [fp8, int8]}, rows: 64, keys: 64}
  - {when: {head_dim: 128, skip_softmax: true}, rows: 64, keys: 64}
  # This one has the registers for 128 rows only without the patterns.
  - {when: {<<: &fp8_cache {sm: [100, 103], head_dim: 128, dtype: fp16, kv_dtype: fp8}, chunks: false}, rows: 128, keys: 32}
  - {when: *fp8_cache, rows: 64, keys: 64}
  # With 128 rows of size 128, more keys would spill.
  - {when: {sm: [100, 103], head_dim: 128, dtype: fp16, kv_dtype: same}, rows: 128, keys: 32}
  - when: {head_dim: 128, kv_dtype: same, alibi: false, tree_mask: false, quantized_output: false, chunks: false,
           key_ranges: false, custom_mask: false, bias: false, distance_bias: false, variant: none}
    rows: 128
    keys: 48
  - {when: {head_dim: 128, kv_dtype: nvfp4}, rows: 64, keys: 64}
  - {when: {head_dim: 128}, rows: 128, keys: 32}
  - {when: {head_dim: [192/128, 192], dtype: *wide, kv_dtype: same}, rows: 64, keys: 64}
  - {when: {head_dim: 256, custom_mask: false}, rows: 64, keys: 64}
  # Widening 8-bit inputs leaves too few registers for masks and biases.
  - {when: {head_dim: 256, dtype: [fp8, int8]}, rows: 64, keys: 48}
  - {when: {head_dim: 256}, rows: 64, keys: 64}
  - {when: {head_dim: 512/256}, rows: 64, keys: 16}
