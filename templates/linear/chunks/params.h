#pragma once

#include "device/tensor_map.h"
#include "linear/pieces.h"

namespace attngen::linear::chunks {

struct Params {
  TensorMap q, k, v;  // [channel, head, token, outer], for Hopper
  Problem problem;
  Pieces pieces;
  Divisor heads, row_blocks;  // summaries of the delta rule have blocks for M, after those for Z
  bool summarises;
};

}  // namespace attngen::linear::chunks
