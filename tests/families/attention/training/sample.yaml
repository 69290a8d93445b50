# What of the spec `training` is built without a GPU: one kernel of each kind, for the emulator.
version: 1
backward:
  - matrix: {dtype: bf16, head_dim: 64}
  - matrix: {dtype: bf16, head_dim: 64, custom_mask: true, bias: true}
bias_gradients: {matrix: {dtype: bf16}}
merge_gradients: {matrix: {}}
prefill:
  matrix: {dtype: bf16, head_dim: 64, layout: separate_q_k_v, dropout: true}
  specialize: [alibi, softcapping, quantized_output]
