// The launches of a backward call, and the workspace that they share.
#pragma once

#include "attention/backward/problem.h"
#include "host/call.h"

namespace attngen::backward {

Plan plan(const Problem& problem, const Target& target);
void run(const Problem& problem, const Call& call);

}  // namespace attngen::backward
