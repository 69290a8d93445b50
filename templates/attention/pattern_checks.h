#pragma once

#include "attention/problem.h"
#include "attngen/attention.h"
#include "host/tensor.h"

namespace attngen::attention {

// Checks chunks, key ranges, custom masks, biases and key lists, and adds them to an otherwise complete
// problem.
void check_patterns(const attngen_attention_params& params, const TensorReader& read, const Tensor& q,
                    Problem& problem);

}  // namespace attngen::attention
