// Makes a Problem of a call's arguments, with the checks that their declaration cannot state.
#pragma once

#include "attention/problem.h"
#include "generated/arguments/attention.h"

namespace attngen::attention {

using Arguments = declared::Attention;

// Refuses whatever a kernel could not serve safely, short of the values that live on the device.
Problem check(const Arguments& in);

// Parts of that, for an otherwise complete problem.
void check_patterns(const Arguments& in, Problem& problem);   // chunks, key ranges, masks, biases, key lists
void check_precision(const Arguments& in, Problem& problem);  // 8-bit scales and skip-softmax

// Of a tensor [..., n] with a row for each query token.
inline Rows token_rows(const Tensor& tensor, const Problem& problem) {
  return {tensor.data(), problem.cu_seqlens_q ? 0 : tensor.byte_stride(0), tensor.byte_stride(-2), 0};
}

}  // namespace attngen::attention
