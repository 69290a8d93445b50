#pragma once

#include "attention/problem.h"
#include "attngen/attention.h"
#include "host/tensor.h"

namespace attngen::attention {

// Checks the scales of 8-bit queries and the approximations, and adds them to a problem that has its shapes.
void check_precision(const attngen_attention_params& params, const TensorReader& read, Problem& problem);

}  // namespace attngen::attention
