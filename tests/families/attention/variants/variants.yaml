# The variants of the tests and of the benchmark. Between them they use every operation and kind of argument.
version: 1

variants:
  alibi:
    arguments: {slope: float per head from 0.001 to 0.25}
    score: score - slope * abs(q_pos - k_pos)

  reals:
    arguments:
      warmth: float from 0.5 to 1.5
      gain: float per request from 0.5 to 1.25
      focus: float per query from 0.5 to 1.5
      prior: float per key from -2 to 2
    score: >
      gain * (score / warmth if k_pos >= 4 else min(max(score, -1.5), 2))
      + tanh(prior) * sqrt(focus) - log(1 + abs(q_pos - k_pos)) / (2 + head) + exp(-float(q_len) / kv_len)

  documents:
    arguments:
      shared: int from 0 to 20
      stride: int per head from 2 to 5
      phase: int per request from -4 to 4
      q_document: int per query from 0 to 2
      k_document: int per key from 0 to 2
    mask: >
      k_pos < shared or q_document == k_document
      and not 3 < (k_pos - q_pos) % 8 <= stride + 2 and (k_pos & 48 | 1) ^ request != (q_pos + phase) // stride
      or k_pos > kv_len - 2

  packed:
    arguments: {q_document: int per query from 0 to 2, k_document: int per key from 0 to 2}
    mask: q_document == k_document

prefill:
  - matrix: {dtype: bf16, head_dim: 128, layout: separate_q_k_v, variant: [alibi, packed]}
    specialize: {alibi: false, softcapping: false}
  - matrix: {dtype: bf16, head_dim: 128, layout: separate_q_k_v, alibi: true}  # the built-in, to compare with
    specialize: {alibi: true, softcapping: false}
  - matrix:
      dtype: bf16
      head_dim: 128
      layout: [separate_q_k_v, q_paged_kv]
      softcapping: [false, true]
      alibi: [false, true]
      return_softmax: [false, true]
      bias: [false, true]
      ring: [false, true]
      variant: [reals, documents]

decode:
  matrix:
    dtype: bf16
    head_dim: 128
    rows: 16
    softcapping: [false, true]
    alibi: [false, true]
    return_softmax: [false, true]
    beams: [false, true]
    ring: [false, true]
    variant: [alibi, reals, documents]
