// Checked calls of block_maxima, logit_maxima and expand_groups, as their kernels receive them.
#pragma once

#include "device/options.h"
#include "device/page_map.h"
#include "device/ragged.h"
#include "indexer/blocks/row_maxima.h"
#include "indexer/topk/problem.h"

namespace attngen::key_blocks {

constexpr int kWarps = 4, kThreads = kWarps * kWarpLanes;
constexpr int kTileRows = 32, kMostDim = 128;

namespace hopper {

constexpr int kConsumers = 3, kThreads = 128 * (kConsumers + 1), kSharedBytes = 129 * 1024;
constexpr int kTileRows = 128 * kConsumers, kStepKeys = 128;

}  // namespace hopper

// Rows count through the heads, and then through all sequences' tokens. A tile is one sequence's rows up
// to the next multiple of kTileRows. A warp takes a tile and every `splits`-th block of keys; on Hopper, a
// block of threads does so with steps.
struct MaximaProblem {
  Dtype dtype;
  Rows q, cache, out;
  int dim;
  Divisor heads, tokens;  // tokens: of one sequence, or of all if ragged
  int batch, all_tokens;
  const int32_t *cu_seqlens, *kv_lens;
  PageMap page_map;
  Divisor block_size;
  int blocks, first_blocks, last_blocks;
  int most_keys;  // that both the page table and `out` have room for
  int tiles;      // first one for the start of each sequence, and then one for each such multiple
  Divisor splits;
  Alarm alarm;

  HOST_DEVICE RaggedRows tokens_of(int sequence) const {
    return RaggedRows::of_either(cu_seqlens, sequence, batch, all_tokens, tokens.value);
  }
  HOST_DEVICE char* row_of(const Rows& tensor, int row) const {
    const int token = heads.quotient(row);
    return tensor.at(tokens.quotient(token), tokens.remainder(token), heads.remainder(row));
  }
};

struct LogitMaximaProblem {
  topk::Scores scores;
  RowMaxima maxima;
  Divisor parts;  // of a row, each for one block of threads
};

struct ExpandProblem {
  IndexTable groups;
  const int32_t* lengths;
  int32_t* out;
  int64_t out_stride;
  int rows, k, places;
  Divisor ratio;
  topk::Pages pages;  // without a table, the results are tokens
  Alarm alarm;
};

}  // namespace attngen::key_blocks
