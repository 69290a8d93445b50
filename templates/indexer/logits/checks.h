#pragma once

#include "attngen/indexer.h"
#include "host/tensor.h"
#include "indexer/logits/problem.h"

namespace attngen::indexer {

struct CheckedLogits {
  Problem problem;
  int blocks;  // that the schedule has, if any
};

CheckedLogits check_logits(const attngen_indexer_logits_params& params, const TensorReader& reader);
ScheduleProblem check_schedule(const attngen_indexer_schedule_params& params, const TensorReader& reader);

}  // namespace attngen::indexer
