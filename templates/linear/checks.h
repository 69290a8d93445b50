// From the declared arguments of each operation to a Problem, with the checks that need arithmetic.
#pragma once

#include "generated/arguments/linear.h"
#include "linear/problem.h"

namespace attngen::linear {

Problem check_delta_rule(const declared::DeltaRule& in);
Problem check_mamba2(const declared::Mamba2& in);
Problem check_settle_replay(const declared::SettleReplay& in);

}  // namespace attngen::linear
