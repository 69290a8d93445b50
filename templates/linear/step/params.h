#pragma once

#include "linear/pieces.h"

namespace attngen::linear::step {

constexpr int kThreads = 128, kWarps = kThreads / 32;
constexpr int kMostKeyChannels = 256;
constexpr int kStagedTokens = 8;  // also the longest request that is not worth a chunk
constexpr int kLaneRows = 4, kLaneChannels = 16;
constexpr int kChainRows = 8, kChainThreads = 32 * kChainRows;
constexpr int kDecodeRows = 8, kDecodeChannels = 128;  // of a warp
constexpr int kDecodeThreads = kThreads + 2 * 32;

HOST_DEVICE constexpr int lanes_per_row(int key_dim) { return key_dim <= 8 * kLaneChannels ? 8 : 16; }
HOST_DEVICE constexpr int rows_at_once(int key_dim) { return kThreads / lanes_per_row(key_dim) * kLaneRows; }

// The grid has the planner's block, then those that clear rows, then those of each request and head.
struct Params {
  Problem problem;
  Pieces pieces;
  Alarm alarm;
  int longest;  // the requests that are longer are planned, not served
  int planners, clearers;
  Divisor heads, row_blocks;
};

}  // namespace attngen::linear::step
