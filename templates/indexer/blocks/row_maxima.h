// Where the largest score of each block of a row goes. A row's blocks count from its first key.
#pragma once

#include "device/arithmetic.h"

namespace attngen::key_blocks {

struct RowMaxima {
  float* out;
  int64_t out_stride;
  Divisor block_size;
  int blocks, first_blocks, last_blocks;  // in a row; and how many are forced at its start and its end
};

}  // namespace attngen::key_blocks
