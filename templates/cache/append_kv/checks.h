// The parts of append_kv's Problem that rotate and the latent cache fill too, with the checks that they need.
#pragma once

#include <climits>

#include "cache/append_kv/problem.h"
#include "host/tensor.h"

namespace attngen::append_kv {

// A call's new tokens: `tensor` starts with [tokens] if they are ragged, and else with [batch, tokens].
struct Tokens {
  const Tensor& tensor;
  bool is_ragged;

  int axes() const { return is_ragged ? 1 : 2; }
  // Of a tensor that starts with those axes, or has them after `skipped` others.
  Rows rows_of(const Tensor& other, int skipped = 0) const;
  TokenIndices indices_of(const Tensor& indices) const;  // [...] or [3, ...]
};

Problem check_tokens(const Tokens& tokens);  // in sequences along the batch axis, or else in one
Transfer check_source(const Tensor& source, int dim_multiple);    // of [..., heads, dim]
Transfer check_rotated(const Tensor& source, const Tensor& out);  // in place, if `out` is absent
Rope check_tables(const Tensor& cos, const Tensor& sin, bool interleaved, int dim);
Problem with_groups(Problem problem);

// `in` holds the declared arguments.
template <class Arguments>
Problem check_placed(const Arguments& in, const Tokens& tokens, const Tensor& cache) {
  const int64_t slots = in.size.pages * in.size.page_size;
  require(!in.slot_mapping || slots <= INT_MAX, "slot_mapping needs a ", cache.name(),
          " of under 2^31 slots, got ", slots, kLimit);
  Problem problem = check_tokens(tokens);
  problem.batch = in.size.batch;
  if (problem.batch == 0) problem.rows = 0;
  problem.tokens_are_requests &= !in.cu_seqlens_q;
  problem.cu_seqlens = in.cu_seqlens_q.template data<int32_t>();
  problem.q_lens = in.q_lens.template data<int32_t>();
  problem.kv_lens = in.kv_lens.template data<int32_t>();
  problem.slot_mapping = tokens.indices_of(in.slot_mapping);
  return problem;
}

template <class Arguments>
Rope check_rope(const Arguments& in, const Tokens& tokens, int dim) {
  Rope rope = check_tables(in.rope_cos, in.rope_sin, in.rope_interleaved, dim);
  rope.positions = tokens.indices_of(in.positions);
  return rope;
}

}  // namespace attngen::append_kv
