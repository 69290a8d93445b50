// Which tiles and keys a block takes. Every warp that needs to know works it out for itself.
#pragma once

#include "indexer/logits/problem.h"

namespace attngen::indexer {

// The keys of a tile that one block takes. They start at a multiple of a step.
struct Segment {
  int first_row, rows;
  Range keys;
  int longest_row;  // whose pages are read: a shorter one's may end in junk

  HOST_DEVICE int steps() const { return ceil_div(keys.end - keys.start, kStepKeys); }
};

class Scheduler {
 public:
  HOST_DEVICE Scheduler(const Problem& problem, int block, int blocks)
      : problem_(problem), block_(block), blocks_(blocks) {
    if (!problem.is_paged()) return;
    const Boundary start = problem.schedule[block], end = problem.schedule[block + 1];
    next_ = block == 0 ? Boundary{} : within_bounds(start);
    end_ = block == blocks - 1 ? Boundary{problem.queries.rows, 0} : within_bounds(end);
  }

  // False once there is no more. A segment is never empty.
  HOST_DEVICE bool advance(Segment& segment) {
    while (!problem_.is_cache_empty && advance_even_to_empty(segment))
      if (!segment.keys.empty()) return true;
    return false;
  }

  HOST_DEVICE bool advance_even_to_empty(Segment& segment) {
    return problem_.is_paged() ? next_paged(segment) : next_packed(segment);
  }

 private:
  HOST_DEVICE Boundary within_bounds(Boundary given) const {
    return {clamp(given.row, 0, problem_.queries.rows), clamp(given.step, 0, kMaxKeys / kStepKeys)};
  }

  HOST_DEVICE Segment whole_tile(int first_row, int rows) const {
    Range all{kMaxKeys, 0};
    int longest_row = first_row;
    NO_UNROLL
    for (int row = first_row; row < first_row + rows; ++row) {
      const Range keys = problem_.keys_of(row);
      if (keys.empty()) continue;
      if (keys.end > all.end) longest_row = row;
      all = {lesser(all.start, keys.start), greater(all.end, keys.end)};
    }
    return {first_row, rows, {lesser(all.start, all.end) / kStepKeys * kStepKeys, all.end}, longest_row};
  }

  // Behind a boundary lie all earlier rows, and the earlier steps of a tile that starts at its row. A block
  // takes what lies behind its end but not behind its start. So any schedule covers every key: a foreign one
  // may only give some to several blocks.
  HOST_DEVICE bool next_paged(Segment& segment) {
    const bool is_last = next_.row >= end_.row;
    if (is_last && (end_.step == 0 || end_.row == problem_.queries.rows)) return false;
    if (next_.row > end_.row) next_ = {end_.row, 0};
    segment = whole_tile(next_.row, problem_.queries.rows_of_tile(next_.row));
    segment.keys = {next_.step * kStepKeys,
                    lesser(segment.keys.end, is_last ? end_.step * kStepKeys : kMaxKeys)};
    next_ = {next_.row + segment.rows, 0};
    if (is_last) end_.step = 0;
    return true;
  }

  // The tiles that fill no wave are cut into a share for every block, which touches at most two of them. The
  // others are dealt back and forth, which evens out causal lengths.
  HOST_DEVICE bool next_packed(Segment& segment) {
    const int tile_rows = kPanels * problem_.panel_rows(), rows = problem_.queries.rows;
    const int tiles = ceil_div(rows, tile_rows), spare = tiles % blocks_;
    const int call = next_.row++, wave = call - 2;
    const int tile = wave < 0 ? block_ * spare / blocks_ + call
                              : spare + wave * blocks_ + (wave % 2 ? blocks_ - 1 - block_ : block_);
    segment = {};
    if (tile >= tiles) return wave < 0;
    const auto share_before = [&](int block) { return clamp(block * spare - tile * blocks_, 0, blocks_); };
    const Range share = wave < 0 ? Range{share_before(block_), share_before(block_ + 1)} : Range{0, blocks_};
    if (share.empty()) return true;

    segment = whole_tile(tile * tile_rows, lesser(tile_rows, rows - tile * tile_rows));
    const int steps = segment.steps(), each = steps / blocks_, rest = steps % blocks_;
    const auto key_at = [&](int part) {
      return segment.keys.start + (part * each + part * rest / blocks_) * kStepKeys;
    };
    // With maxima, shares overlap so far that each block of keys lies within one.
    const int overlap = problem_.has_maxima() ? round_up(problem_.maxima.block_size.value - 1, kStepKeys) : 0;
    const int start = key_at(share.start), end = key_at(share.end);
    segment.keys = {start, lesser(end + (start < end ? overlap : 0), segment.keys.end)};
    return true;
  }

  const Problem& problem_;
  int block_, blocks_;
  Boundary next_{}, end_{};  // with packed keys, next_.row counts the calls
};

}  // namespace attngen::indexer
