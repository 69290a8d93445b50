// The largest q · k in each block of keys. Both operands go straight from memory into mma's registers, 16
// bytes a lane. That permutes the channels of Q and K alike, which leaves their product as it is.
#pragma once

#include "device/ptx/mma.cuh"
#include "indexer/blocks/tile.cuh"

namespace attngen::key_blocks {

constexpr int kSpanChannels = 32, kSpans = kMostDim / kSpanChannels;  // a span is what a quad loads at once
constexpr int kLaneRows = kTileRows / 8;                              // a quad has every eighth
constexpr int kStepKeys = 32;

using Spans = uint4[kSpans];

DEVICE void load_spans(Spans& spans, const char* row, int dim) {
  UNROLL
  for (int span = 0; span < kSpans; ++span) {
    const uint4* chunk = reinterpret_cast<const uint4*>(row) + 4 * span + ptx::lane() % 4;
    spans[span] = row && span * kSpanChannels < dim ? __ldg(chunk) : uint4{};
  }
}

// Raises each row's maximum over the step's keys from `first` up to its own `lasts`. Those after `last` are
// not read. Returns whether a page is bad.
template <Dtype kDtype>
DEVICE bool score_step(const MaximaProblem& problem, const Tile& tile, const Spans (&queries)[kLaneRows],
                       int first, int last, const int (&lasts)[kLaneRows], float (&maxima)[kLaneRows]) {
  const Slot slot = ptx::lane() <= last - first
                        ? problem.page_map.of_token(tile.sequence, first + ptx::lane(), problem.alarm)
                        : Slot{};
  const char* own_key = slot.exists() ? problem.cache.at(slot.page, slot.offset, 0) : nullptr;
  Spans keys[kStepKeys / 8];
  UNROLL
  for (int eight = 0; eight < kStepKeys / 8; ++eight)
    load_spans(keys[eight], ptx::pointer_of_lane(own_key, 8 * eight + ptx::lane() / 4), problem.dim);
  UNROLL
  for (int row = 0; row < kLaneRows; row += 2) {
    if (8 * row >= tile.rows) break;
    UNROLL
    for (int eight = 0; eight < kStepKeys / 8; ++eight) {
      float scores[4] = {};
      UNROLL
      for (int span = 0; span < kSpans; ++span) {
        const uint4 &upper = queries[row][span], &lower = queries[row + 1][span], &key = keys[eight][span];
        ptx::mma<kDtype>(scores, {upper.x, lower.x, upper.y, lower.y}, key.x, key.y);
        ptx::mma<kDtype>(scores, {upper.z, lower.z, upper.w, lower.w}, key.z, key.w);
      }
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const bool is_visible = 8 * eight + ptx::lane() % 4 * 2 + i % 2 <= lasts[row + i / 2] - first;
        if (is_visible) maxima[row + i / 2] = fmaxf(maxima[row + i / 2], scores[i]);
      }
    }
  }
  return __any_sync(ptx::kAllLanes, slot.is_bad());
}

template <Dtype kDtype>
DEVICE void score_blocks(const MaximaProblem& problem, const Tile& tile, int split, int seen_blocks) {
  const int quad = ptx::lane() / 4, last_position = tile.last_position(problem);
  Spans queries[kLaneRows];
  int positions[kLaneRows];
  UNROLL
  for (int i = 0, row = quad; i < kLaneRows; ++i, row += 8) {
    load_spans(queries[i], row < tile.rows ? problem.row_of(problem.q, tile.first_row + row) : nullptr,
               problem.dim);
    positions[i] = tile.position_of(problem, row);
  }
  NO_UNROLL
  for (int block = split; block < seen_blocks; block += problem.splits.value) {
    const int begin = block * problem.block_size.value,
              last = lesser(begin + problem.block_size.value - 1, last_position);
    float maxima[kLaneRows];
    int lasts[kLaneRows];
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) maxima[i] = -INFINITY, lasts[i] = lesser(positions[i], last);
    bool is_bad = false;
    NO_UNROLL
    for (int first = begin; first <= last; first += kStepKeys)
      is_bad |= score_step<kDtype>(problem, tile, queries, first, last, lasts, maxima);

    // Each lane of a quad stores one of its rows.
    float maximum = 0;
    UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      const float largest = ptx::reduce_lanes<4>(maxima[i], [](float a, float b) { return fmaxf(a, b); });
      if (ptx::lane() % 4 == i) maximum = largest;
    }
    const int row = quad + ptx::lane() % 4 * 8, position = tile.position_of(problem, row);
    maximum = score_of(problem, block, position, is_bad, maximum);
    if (row < tile.rows)
      reinterpret_cast<float*>(problem.row_of(problem.out, tile.first_row + row))[block] = maximum;
  }
}

DEVICE void find_maxima(const MaximaProblem& problem) {
  // A block's warps read the same keys, and so find them in L1.
  const int index = problem.splits.quotient(blockIdx.x) * kWarps + threadIdx.x / kWarpLanes;
  const int split = problem.splits.remainder(blockIdx.x);
  if (index >= problem.tiles) return;
  const Tile tile = find_tile(problem, index, kTileRows);
  if (tile.rows <= 0) return;
  const int seen_blocks = problem.block_size.ceiling(tile.seen_keys(problem));
  fill_from(problem, tile, seen_blocks, split, problem.splits.value);
  if (split >= seen_blocks) return;
  if (problem.dtype == Dtype::fp16) {
    score_blocks<Dtype::fp16>(problem, tile, split, seen_blocks);
  } else {
    score_blocks<Dtype::bf16>(problem, tile, split, seen_blocks);
  }
}

}  // namespace attngen::key_blocks
