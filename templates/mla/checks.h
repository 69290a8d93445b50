// Turns the arguments of latent attention into a Problem, or refuses them.
#pragma once

#include "generated/arguments/mla.h"
#include "mla/params.h"

namespace attngen::mla {

Problem check(const declared::Mla& in);
ScheduleParams check_schedule(const declared::MlaSchedule& in);

}  // namespace attngen::mla
