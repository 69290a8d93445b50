// Turns the arguments of the two operations that share a kernel into its Problem, or refuses them.
#pragma once

#include "append_kv/problem.h"
#include "host/tensor.h"

namespace attngen::append_kv {

// How groups are dealt to warps depends on the card, and is left for the launch.
Problem check_append(const attngen_append_kv_params& params, const TensorReader& reader);
Problem check_rotate(const attngen_rotate_params& params, const TensorReader& reader);

}  // namespace attngen::append_kv
