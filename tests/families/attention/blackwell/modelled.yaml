# All that the blackwell back end serves, and a specialised kernel of each loader.
version: 1
prefill:
  matrix:
    dtype: [fp16, bf16, fp8]
    head_dim: [48, 64, 112, 128, {qk: 192, v: 128}]
    alibi: [false, true]
    softcapping: [false, true]
    return_softmax: [false, true]
    fast_fp8: [false, true]
  specialize:
    - {dtype: bf16, head_dim: 128, alibi: false, softcapping: false}
