#pragma once

#include "device/tensor_map.h"
#include "linear/pieces.h"

namespace attngen::linear::chunks {

struct Params {
  TensorMap q, k, v, out;  // [channel, head, token, outer], for Hopper
  Problem problem;
  Pieces pieces;
  Divisor heads;
  Divisor sheets, sheet_pairs;  // of a head. Summaries of the delta rule have those of M after those of Z
  bool summarises;
};

}  // namespace attngen::linear::chunks
