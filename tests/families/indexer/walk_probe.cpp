// The work that the indexer's blocks give themselves, for the host.
#include "indexer/logits/scheduler.h"

using namespace attngen;
using namespace attngen::indexer;

namespace {

// Adds 1 to counts[row, key] for each logit that a block writes, and keeps each block's number of steps.
void walk_all(const Problem& problem, int blocks, int32_t* counts, int32_t* steps) {
  for (int block = 0; block < blocks; ++block) {
    Scheduler scheduler(problem, block, blocks);
    for (Segment segment; scheduler.advance(segment);) {
      steps[block] += segment.steps();
      for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
        const Range own = problem.keys_of(row);
        const int end = lesser(own.end, segment.keys.start + segment.steps() * kStepKeys);
        for (int key = greater(own.start, segment.keys.start); key < end; ++key)
          counts[row * problem.key_count + key] += key < segment.keys.end ? 1 : 100;  // or it was not loaded
      }
    }
  }
}

Problem sized(int rows, int next_n, int keys, int head_bits) {
  Problem problem{};
  problem.queries.rows = rows;
  problem.queries.next_n = Divisor::of(next_n);
  problem.key_count = problem.columns = keys;
  problem.head_bits = head_bits;
  return problem;
}

}  // namespace

extern "C" void walk_packed(int rows, int keys, int head_bits, const int32_t* starts, const int32_t* ends,
                            int blocks, int32_t* counts, int32_t* steps) {
  Problem problem = sized(rows, 1, keys, head_bits);
  problem.starts = starts;
  problem.ends = ends;
  walk_all(problem, blocks, counts, steps);
}

extern "C" void walk_paged(int rows, int keys, int next_n, char* lengths, const int32_t* indices,
                           const Boundary* schedule, int blocks, int32_t* counts, int32_t* steps) {
  Problem problem = sized(rows, next_n, keys, 6);
  problem.queries.lengths = {lengths, 4 * next_n, 4, 0};
  problem.queries.indices = indices;
  problem.schedule = schedule;
  problem.has_cache = true;
  walk_all(problem, blocks, counts, steps);
}
