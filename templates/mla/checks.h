// Turns the arguments of latent attention into a Problem, or refuses them.
#pragma once

#include "attngen/mla.h"
#include "host/tensor.h"
#include "mla/params.h"

namespace attngen::mla {

Problem check(const attngen_mla_params& params, const TensorReader& reader);
ScheduleParams check_schedule(const attngen_mla_schedule_params& params, const TensorReader& reader);

}  // namespace attngen::mla
