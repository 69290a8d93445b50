#pragma once

#include "attention/problem.h"
#include "attngen/attention.h"
#include "host/tensor.h"

namespace attngen::attention {

// Refuses whatever a kernel could not serve safely, short of the values that live on the device.
Problem check(const attngen_attention_params& params, const TensorReader& read);

}  // namespace attngen::attention
