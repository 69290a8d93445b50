// The row that a thread works on, and its parts.
#pragma once

#include "attention/merge/part.cuh"

namespace attngen::merge {

struct Row {
  int outer, token, head;
  bool exists;
  int lanes, lane;  // that share it, and this one among them

  DEVICE explicit Row(const Parts& parts) : lanes(1 << parts.lane_bits), lane(threadIdx.x & (lanes - 1)) {
    const int64_t number = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> parts.lane_bits;
    exists = number < parts.rows;
    const int index = exists ? int(number) : 0, flat_token = parts.heads.quotient(index);
    outer = parts.tokens.quotient(flat_token), token = parts.tokens.remainder(flat_token);
    head = parts.heads.remainder(index);
  }

  // `index` is that of a part within the stack.
  DEVICE char* out_in(const Result& stack, int index = 0) const {
    return stack.out.at(outer, token, head) + index * stack.out_part_stride;
  }
  DEVICE char* softmax_in(const Result& stack, int index = 0) const {
    return stack.softmax.at(outer, token, head) + index * stack.softmax_part_stride;
  }
};

DEVICE float& number_at(char* address) { return *reinterpret_cast<float*>(address); }

DEVICE Part softmax_of(const Parts& parts, const Result& stack, const Row& row, int index = 0) {
  char* softmax = row.softmax_in(stack, index);
  const float max = number_at(softmax), sum = parts.has_stats ? number_at(softmax + stack.sum_offset) : 1.f;
  // Other libraries mark a row without keys by an LSE of +inf.
  return Part::of(max, max == INFINITY && !parts.has_stats ? 0.f : sum);
}

// `visit` gets the number of each part's tensor, and its index there.
template <class Visit>
DEVICE void for_each_part(const Parts& parts, Visit visit) {
  NO_UNROLL
  for (int tensor = 0; tensor < parts.tensor_count; ++tensor) {
    NO_UNROLL
    for (int index = 0; index < parts.partial[tensor].parts; ++index) visit(tensor, index);
  }
}

}  // namespace attngen::merge
