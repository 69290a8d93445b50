// Chooses the kernels for a checked attention call, and launches them.
#pragma once

#include "attention/problem.h"
#include "host/call.h"

namespace attngen::attention {

Plan plan(const Problem& problem, const Target& target);

// Refuses a short workspace before the first launch.
void run(const Problem& problem, const Call& call);

}  // namespace attngen::attention
