// One checked call for logits, as its kernel receives it:
//   logit[query, key] = sum over heads of  weight[query, head] * ReLU(Q[query, head] . K[key])
//
// Keys are the rows of the matrix product and (query, head) pairs its columns, so that the sum over heads
// stays within four lanes. A tile is a few neighbouring queries that share each load of keys. Its columns
// make up to three panels, and its keys are counted in steps.
#pragma once

#include "device/alarm.h"
#include "device/tensor_map.h"
#include "indexer/blocks/row_maxima.h"
#include "indexer/format.h"

namespace attngen::indexer {

constexpr int kMaxHeads = 64;
constexpr int kMaxKeys = 1 << 30;
constexpr int kPanels = 3, kPanelColumns = 128;  // a panel is what one warpgroup multiplies
constexpr int kStepKeys = 64;                    // the rows of one wgmma
constexpr int kPagedTileRows = kPanels * kPanelColumns / kMaxHeads;  // a schedule suits any number of heads

struct Range {
  int start, end;

  HOST_DEVICE bool empty() const { return start >= end; }
};

// The queries of a paged call: row b * next_n + t is query t of sequence b.
struct Sequences {
  // With `indices`, no tile crosses a multiple of this, which bounds the search for a run's first row.
  static constexpr int kRunLimit = 16 * kPagedTileRows;

  int rows;
  Divisor next_n;
  Rows lengths;    // int32
  int shortening;  // 1 if each query sees one key fewer than the next, else 0
  const int32_t* indices;

  HOST_DEVICE int given_length(int sequence, int token) const {
    return *reinterpret_cast<const int32_t*>(lengths.at(sequence, token, 0));
  }

  HOST_DEVICE int length(int row) const {
    const int token = next_n.remainder(row), given = given_length(next_n.quotient(row), token);
    return clamp(greater(given, 0) - shortening * (next_n.value - 1 - token), 0, kMaxKeys);
  }

  HOST_DEVICE bool starts_tile(int row) const {
    int earlier = indices ? 0 : next_n.remainder(row);
    while (indices && continues_run(row - earlier)) ++earlier;
    return earlier % kPagedTileRows == 0;
  }

  HOST_DEVICE int rows_of_tile(int row) const {
    if (!indices) return lesser(kPagedTileRows, next_n.value - next_n.remainder(row));
    int count = 1;
    while (count < kPagedTileRows && row + count < rows && continues_run(row + count)) ++count;
    return count;
  }

  HOST_DEVICE bool continues_run(int row) const {
    return row % kRunLimit != 0 && indices[row] == indices[row - 1];
  }
};

// Where a block's share of a paged call begins, and the one before ends.
struct Boundary {
  int row, step;  // a tile's first row, and one of its steps
};

struct Problem {
  IndexFormat format;
  int dim, heads;
  int head_bits;  // log2 of the columns that a query takes: 32 or 64

  Sequences queries;  // with packed keys, each row is a sequence, and has no length
  Quantized q;
  Rows weights;
  bool has_bf16_weights;

  Quantized k;    // packed keys are one page
  int key_count;  // no range goes further
  bool is_cache_empty;
  const int32_t *starts, *ends;
  PageMap page_map;
  const Boundary* schedule;  // null with packed keys or lists
  bool has_cache;
  IndexTable blocks;   // each row's list
  Divisor block_size;  // 0 without lists

  char* out;
  int64_t out_stride;
  int columns, out_bytes;  // of one logit
  bool cleans, compresses;
  bool needs_whole_ranges;       // else what does not fit the columns is left out
  key_blocks::RowMaxima maxima;  // only of packed keys

  int first_request;  // for reports
  Alarm alarm;

  HOST_DEVICE bool is_paged() const { return has_cache; }
  HOST_DEVICE bool has_lists() const { return block_size.value; }
  HOST_DEVICE bool has_maxima() const { return maxima.blocks; }
  HOST_DEVICE int panel_rows() const { return kPanelColumns >> head_bits; }

  // The keys that the row has logits for, whatever the device holds.
  HOST_DEVICE Range keys_of(int row) const {
    if (is_paged()) return {0, lesser(queries.length(row), key_count)};
    const auto [start, end] = whole_range_of(row);
    return {start, start + lesser(end - start, columns)};
  }

  // Of packed keys, whether or not they fit the columns.
  HOST_DEVICE Range whole_range_of(int row) const {
    const int start = clamp(starts[row], 0, key_count);
    return {start, clamp(ends[row], start, key_count)};
  }

  HOST_DEVICE Slot slot_of(int row, int key) const {
    return is_paged() ? page_map.of_token(queries.next_n.quotient(row), key) : Slot{0, key};
  }

  template <class T>
  HOST_DEVICE const T* of_query(const Rows& tensor, int row, int head) const {
    const Divisor& next_n = queries.next_n;
    return reinterpret_cast<const T*>(tensor.at(next_n.quotient(row), next_n.remainder(row), head));
  }
};

struct Params {
  TensorMap keys, scales;  // the hopper back end's, by (page, offset)
  Problem problem;
  int box_keys;         // of one copy, which lies within a page
  Divisor blocks_each;  // for a sequence in a small call, and for a row with lists
};

// A paged call is small if shared memory holds all the keys that it may have, with the blocks shared equally
// among its sequences.
namespace small {

constexpr int kThreads = 4 * kPanelColumns, kSteps = 12;  // of a block; with more, the pipeline is quicker
constexpr int kSharedBytes = 117 * 1024;

// The blocks for each sequence, or 0 if the call is not small.
constexpr int blocks_each(int sequences, int keys, int blocks) {
  return ceil_div(keys, kStepKeys) <= blocks / sequences * kSteps ? blocks / sequences : 0;
}

}  // namespace small

namespace listed {

constexpr int kThreads = kPanelColumns, kBlocksPerSm = 3, kSharedBytes = 33 * 1024;
constexpr int kOctetKeys = 8;  // divides the size of a listed block
constexpr int kRunColumns = 32 * kOctetKeys, kBlockColumns = kThreads * kOctetKeys;  // at a time
constexpr int kMostColumns = 1 << 28;

}  // namespace listed

struct ScheduleProblem {
  Sequences queries;
  Boundary* boundaries;
  int blocks;
};

constexpr int kScheduleThreads = 256;

struct ScheduleStorage {
  int64_t warp_costs[kScheduleThreads / 32], costs_before[kScheduleThreads];
};

}  // namespace attngen::indexer
