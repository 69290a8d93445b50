#pragma once

#include "attention/problem.h"
#include "attngen/attention.h"
#include "host/tensor.h"

namespace attngen::attention {

// Refuses outputs that overlap an input or one another. All tensors have passed their own checks.
void check_writes(const attngen_attention_params& params, const TensorReader& read, const Tensor& q,
                  const Tensor& k, const Tensor& v, const Problem& problem);

}  // namespace attngen::attention
