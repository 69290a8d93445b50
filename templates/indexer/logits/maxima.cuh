// The maxima of blocks of logits, found soon after the logits are written, while those are still in L2.
#pragma once

#include "indexer/blocks/logit_maxima.cuh"
#include "indexer/logits/output.cuh"
#include "indexer/logits/scheduler.h"

namespace attngen::indexer {

DEVICE key_blocks::RowScores scores_in(const Problem& problem, const OutputRow& row) {
  return {row.key_zero + int64_t{row.keys.start} * problem.out_bytes, row.keys.end - row.keys.start,
          problem.out_bytes == 4 ? topk::Format::fp32 : topk::Format::bf16};
}

// Of the blocks that lie within a segment and end among its `written` keys. A block that crosses the
// segment's start lies within the segment before. Warp `warp` of `warps` takes some of the rows.
DEVICE void store_maxima(const Problem& problem, const Segment& segment, Range written, int warp, int warps) {
  const Divisor& size = problem.maxima.block_size;
  NO_UNROLL
  for (int index = segment.first_row + warp; index < segment.first_row + segment.rows; index += warps) {
    const OutputRow row = OutputRow::of(problem, index);
    const auto keys_before = [&](int key) {
      return clamp(key, row.keys.start, row.keys.end) - row.keys.start;
    };
    const auto blocks_before = [&](int key) {
      return key < row.keys.end ? size.quotient(keys_before(key)) : size.ceiling(keys_before(key));
    };
    const int first = greater(size.ceiling(keys_before(segment.keys.start)), blocks_before(written.start));
    key_blocks::store_maxima(problem.maxima, index, scores_in(problem, row), first + ptx::lane(),
                             blocks_before(written.end), kWarpLanes);
  }
}

// Writes -inf for the blocks past each row's keys. Warp `warp` of the grid's `warps` takes some of the rows.
DEVICE void clean_maxima(const Problem& problem, int warp, int warps) {
  const key_blocks::RowMaxima& maxima = problem.maxima;
  NO_UNROLL
  for (int row = warp; row < problem.queries.rows; row += warps) {
    const Range keys = problem.keys_of(row);
    fill_minus_infinity(reinterpret_cast<char*>(maxima.out + row * maxima.out_stride), sizeof(float),
                        {maxima.block_size.ceiling(keys.end - keys.start), maxima.blocks});
  }
}

}  // namespace attngen::indexer
