#pragma once

#include "generated/arguments/indexer.h"
#include "indexer/logits/problem.h"

namespace attngen::indexer {

struct CheckedLogits {
  Problem problem;
  int blocks;  // that the schedule has, if any
};

CheckedLogits check_logits(const declared::IndexerLogits& in);
ScheduleProblem check_schedule(const declared::IndexerSchedule& in);

}  // namespace attngen::indexer
