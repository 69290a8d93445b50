// Turns a row's chosen groups into their tokens.
#pragma once

#include "indexer/blocks/problem.h"

namespace attngen::key_blocks {

DEVICE void expand(const ExpandProblem& problem) {
  const int row = blockIdx.x, length = greater(problem.lengths[row], 0),
            complete = problem.ratio.quotient(length);
  const topk::Pages& pages = problem.pages;
  const int sequence = pages.table.data ? pages.sequence_of(row) : 0;
  for (int place = threadIdx.x; place < problem.places; place += kThreads) {
    const int index = problem.ratio.quotient(place), offset = problem.ratio.remainder(place);
    const int group = index < problem.k ? problem.groups.at(row, index) : complete;
    const bool exists =
        index < problem.k ? 0 <= group && group < complete : offset < problem.ratio.remainder(length);
    const int token = exists ? group * problem.ratio.value + offset : -1;
    const int result = exists && pages.table.data ? pages.slot(sequence, token) : token;
    if (exists && result < 0) pages.report(sequence, token, row, problem.alarm);
    problem.out[row * problem.out_stride + place] = result;
  }
}

}  // namespace attngen::key_blocks
