// A tile of the rows of block_maxima, and what is stored for its blocks besides their maxima.
#pragma once

#include "device/ragged_search.cuh"
#include "indexer/blocks/problem.h"

namespace attngen::key_blocks {

struct Tile {
  int sequence, first_row, rows;    // it has none if there is no work
  int first_token, first_position;  // of the sequence's new tokens
  bool is_bad;

  DEVICE int position_of(const MaximaProblem& problem, int row) const {
    return first_position + (problem.heads.quotient(first_row + lesser(row, rows - 1)) - first_token);
  }
  DEVICE int last_position(const MaximaProblem& problem) const { return position_of(problem, rows); }
  DEVICE int seen_keys(const MaximaProblem& problem) const {
    return is_bad ? 0 : greater(last_position(problem) + 1, 0);
  }
};

// The whole warp calls this.
DEVICE Tile find_tile(const MaximaProblem& problem, int index, int most_rows) {
  const bool starts_sequence = index < problem.batch;
  const int boundary = (index - problem.batch) * most_rows;
  int sequence = index;
  if (!starts_sequence) {
    const int token = problem.heads.quotient(boundary);
    sequence = problem.cu_seqlens ? owner_of(problem.cu_seqlens, problem.batch, problem.all_tokens, token)
                                  : problem.tokens.quotient(token);
  }
  const RaggedRows own = problem.tokens_of(sequence);
  const int kv_len = greater(problem.kv_lens[sequence], 0);
  const bool is_too_long = own.count > 0 && kv_len > problem.most_keys;
  if (starts_sequence && own.is_bad) problem.alarm.raise(Demand::cu_seqlens_q, sequence, own.bad_offset);
  if (starts_sequence && is_too_long) problem.alarm.raise(Demand::kv_lens, sequence, kv_len);

  const int begin = own.first * problem.heads.value, end = begin + own.count * problem.heads.value;
  const int first_row = starts_sequence ? begin : boundary;
  const int rows =
      starts_sequence || begin < boundary ? lesser(round_up(first_row + 1, most_rows), end) - first_row : 0;
  return {sequence, first_row, rows, own.first, kv_len - own.count, own.is_bad || is_too_long};
}

// `maximum` is -inf if the row, at that position, sees no key of the block.
DEVICE float score_of(const MaximaProblem& problem, int block, int position, bool has_bad_page,
                      float maximum) {
  if (position < block * problem.block_size.value) return maximum;
  const bool is_forced =
      block < problem.first_blocks || problem.block_size.quotient(position) - block < problem.last_blocks;
  return has_bad_page ? NAN : is_forced ? INFINITY : maximum;
}

// The blocks that no row sees. Warp `warp` of the tile's `warps` does its share of the rows.
DEVICE void fill_from(const MaximaProblem& problem, const Tile& tile, int first_block, int warp, int warps) {
  NO_UNROLL
  for (int row = warp; row < tile.rows; row += warps) {
    float* const out = reinterpret_cast<float*>(problem.row_of(problem.out, tile.first_row + row));
    NO_UNROLL
    for (int block = first_block + ptx::lane(); block < problem.blocks; block += kWarpLanes)
      out[block] = tile.is_bad ? NAN : -INFINITY;
  }
}

}  // namespace attngen::key_blocks
