# One kernel, to be broken on purpose.
version: 1
prefill:
  matrix: {dtype: bf16, head_dim: 64, layout: separate_q_k_v}
