// What sampling and the decoder share on the host.
#pragma once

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

template <class T>
PerRow<T> per_row(const Tensor& tensor, T fallback = {}) {
  return {tensor.data<T>(), tensor ? tensor.stride(0) : 0, fallback};
}

}  // namespace attngen::sample
