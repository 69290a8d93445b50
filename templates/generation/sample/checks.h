// What sampling and the decoder share on the host.
#pragma once

#include <type_traits>

#include "generation/sample/problem.h"
#include "host/call.h"
#include "host/tensor.h"

namespace attngen::sample {

// The first `vocab` columns of a tensor [rows, columns].
Logits logits_of(const Tensor& tensor, int vocab);

// A block for each segment of each row.
unsigned streaming_blocks(const Logits& logits, int rows);

// The streaming entry point `suffix`, and then `choice_suffix` with a cluster of `row_blocks` for each row.
void launch_both(const Kernel& kernel, const char* suffix, const Logits& logits, int rows,
                 const void* problem, const Call& call, const char* choice_suffix = "",
                 unsigned row_blocks = 1);

// `axes` says what the count means, as in "[rows]".
template <class T>
PerRow<T> per_row(const Tensor& tensor, int count, const char* axes, T fallback = {}) {
  if (!tensor) return {nullptr, 0, fallback};
  const attngen_dtype dtype = std::is_same_v<T, float> ? ATTNGEN_FP32
                              : sizeof(T) == 8         ? ATTNGEN_INT64
                              : sizeof(T) == 4         ? ATTNGEN_INT32
                                                       : ATTNGEN_UINT8;
  tensor.require_dtype({dtype}).require_shape({count}, axes);
  return {tensor.data<T>(), tensor.stride(0), fallback};
}

}  // namespace attngen::sample
