// Turns the arguments of the two operations that share a kernel into its Problem, or refuses them.
#pragma once

#include "attngen/append_kv.h"
#include "cache/append_kv/problem.h"
#include "host/tensor.h"

namespace attngen::append_kv {

// The alarm is left for the launch, as is how groups are dealt to warps, which depends on the card.
Problem check_append(const attngen_append_kv_params& params, const TensorReader& reader);
Problem check_rotate(const attngen_rotate_params& params, const TensorReader& reader);

// Steps of those checks, which the latent cache shares. Tensors of tokens are [..., heads, dim].
Problem check_tokens(const Tensor& heads);  // in sequences along its batch axis, or else in one
Transfer check_rotated(const Tensor& source, const Tensor& out);  // in place, if `out` is absent
void check_sequences(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k,
                     Problem& problem);
void check_addressing(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k,
                      const Tensor& k_cache, Problem& problem);
Rope check_rope(const attngen_append_kv_params& params, const TensorReader& reader, const Tensor& k);
Problem with_groups(Problem problem);

}  // namespace attngen::append_kv
