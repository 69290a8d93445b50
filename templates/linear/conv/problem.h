// A call of the causal convolution, and how its work is shared.
//
// A request is cut into segments, and a block takes one segment of one tile of channels. The first segment is
// its head, and the others its body. Only a head touches states: the thread that reads a channel's old state
// also writes all of its new ones, which it takes from x. So no block waits for another, or races with it.
#pragma once

#include "linear/batch.h"
#include "linear/bundles.h"

namespace attngen::linear::conv {

constexpr int kThreads = 128, kBlocksPerSm = 4;
constexpr int kTileChannels = kThreads * kBundle;
constexpr int kLeastWidth = 2, kMostWidth = 4;
constexpr int kHistory = kMostWidth - 1;
constexpr int kBurst = 8;  // tokens whose loads are in flight together

// [slot, column, channel]
struct Pool : Bundles {
  // A bundle of channels has its kHistory columns in one run of memory, channel by channel. The view's
  // columns are then the thirds of that run.
  bool is_interleaved;
};

struct Problem {
  Batch batch;
  Bundles x, out;        // [request, token, channel]
  Bundles weight, bias;  // [channel, tap], bundled by tap, and [channel]
  Pool source, state;    // the one that is read, and the one that is written
  int channels, width;
  int columns;  // of state
  bool keeps_drafts, skips_activation;
  bool is_usual;  // the most width, all packed, bf16 inputs and states, and no tree

  // The grid has the bodies, then the heads, then any blocks that clear the rows of no request.
  Divisor segment;         // its tokens
  Divisor tiles;           // of channels
  Divisor bodies_of_each;  // segments of a request that is not ragged
  int bodies;              // segments; if ragged, one for each multiple of `segment` among the rows
  int convolving_blocks, clearing_blocks;
  Alarm alarm;
};

}  // namespace attngen::linear::conv
