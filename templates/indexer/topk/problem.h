// One checked top-k call, as its kernel receives it.
#pragma once

#include <cstdint>

#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/chunk.h"
#include "device/views.h"

namespace attngen::topk {

constexpr int kThreads = 1024, kWarps = kThreads / kWarpLanes;
constexpr int kLaneScores = 32, kWarpScores = kLaneScores * kWarpLanes;  // in registers
constexpr int kTileScores = kWarps * kWarpScores;               // what the largest block holds in registers
constexpr int kMostBlocks = 8;                                  // of a cluster
constexpr int kHistogramBytes = 48 * 1024, kSpareBytes = 1024;  // of shared memory; spare: all the rest

enum class Format { fp32, bf16, fp16 };

HOST_DEVICE constexpr int bytes_of(Format format) { return format == Format::fp32 ? 4 : 2; }

// The keys that one row chooses from.
struct Range {
  int first_key, first_column, length;
};

// How a row's range is dealt to the blocks of a cluster. With several blocks, none gets more than a tile.
struct Split {
  Divisor blocks;  // launched for each row
  Divisor share;   // the scores of each

  // As few blocks as hold the row: their exchanges cost more than a smaller share saves.
  static constexpr Split of(int columns, int most_blocks) {
    columns = greater(columns, 1);
    const int blocks = (columns - 1) / kTileScores + 1;
    if (blocks > most_blocks) return {Divisor::of(1), Divisor::of(columns)};
    return {Divisor::of(blocks), Divisor::of(round_up(ceil_div(columns, blocks), kWarpScores))};
  }

  constexpr bool streams() const { return share.value > kTileScores; }
  // A small block leaves room for others on its multiprocessor.
  constexpr int threads() const { return clamp(share.value / kLaneScores, kThreads / 4, kThreads); }
  constexpr int shared_bytes() const {
    return kSpareBytes + greater(kHistogramBytes, 2 * kLaneScores * threads());
  }

  // The others leave at once, so a short row in a wide matrix costs little.
  HOST_DEVICE constexpr int blocks_at_work(int length) const {
    return share.quotient(greater(length - 1, 0)) + 1;
  }
};

struct Pages {
  IndexTable table;
  const int32_t* sequences;  // may be null
  Divisor rows_per_sequence, size;
  int batch, width;

  // -1 where the table has no page, as values on the device may be anything.
  HOST_DEVICE int slot(int sequence, int token) const {
    const int entry = size.quotient(token);
    if (sequence < 0 || sequence >= batch || entry >= width) return -1;
    const int64_t slot = int64_t{table.at(sequence, entry)} * size.value + size.remainder(token);
    return slot < 0 || slot > INT32_MAX ? -1 : int(slot);
  }
  // Says why `slot` gave -1.
  HOST_DEVICE void report(int sequence, int token, int request, const Alarm& alarm) const {
    const int entry = size.quotient(token);
    if (sequence < 0 || sequence >= batch) return alarm.raise(Demand::topk_sequences, request, sequence);
    if (entry >= width) return alarm.raise(Demand::topk_token, request, token);
    alarm.raise(Demand::page_table, request, table.at(sequence, entry));
  }
  HOST_DEVICE int sequence_of(int row) const {
    return sequences ? sequences[row] : rows_per_sequence.quotient(row);
  }
};

struct Scores {
  const char* data;
  int64_t row_bytes;
  Format format;
  int rows, columns;
  const int32_t *starts, *ends;  // each may be null
  bool compressed;

  HOST_DEVICE const char* at(int row, int column) const {
    return data + row * row_bytes + int64_t{column} * bytes_of(format);
  }
  HOST_DEVICE Range range_of(int row) const {
    const int start = starts ? greater(starts[row], 0) : 0, column = compressed ? 0 : start;
    const int end = ends ? greater(ends[row], start) : INT32_MAX;
    return {start, column, clamp(columns - column, 0, end - start)};
  }
};

struct Problem {
  Scores scores;
  int k;
  bool relative, nan_is_highest;
  IndexTable blocks;  // if there are any, the columns are the keys of each row's listed blocks
  Divisor block_size;
  Pages pages;  // without a table, the results are keys
  int32_t *out, *counts;
  int64_t out_stride;
  Split split;
  int first_request;  // for reports
  Alarm alarm;

  // -1 if the block is negative, or too far on for its keys to have numbers.
  HOST_DEVICE int listed_key(int row, int column) const {
    const int64_t key = int64_t{blocks.at(row, block_size.quotient(column))} * block_size.value +
                        block_size.remainder(column);
    return key < 0 || key > INT32_MAX ? -1 : int(key);
  }
};

}  // namespace attngen::topk
