// How TMA loads K and V without touching memory that is not in use.
//
// A zero weight does not cancel a NaN in V, and TMA writes zeros only outside a tensor, not past the end of a
// sequence within one. So the tensor map has the axes (channel, row, inner, outer, rewind):
//
//  - `inner` and `outer` say where the data is: token and head as one offset, and the sequence.
//  - `row` steps through a tile's tokens, and exists to be left: from kRowExtent - n on, there are n rows.
//  - Starting there adds kRowExtent tokens to the address, and `rewind` takes them off again: its stride
//    times kRowExtent is 2^64 less that much. (A base before the tensor would be simpler, but the hardware
//    touches the base for rows that are out of bounds.)
#pragma once

#include <cstdint>

#include "device/arithmetic.h"
#include "device/tensor_map.h"

namespace attngen::prefill::hopper {

constexpr int kRowExtent = 1 << 30;

constexpr uint64_t rewind_stride(uint64_t token_stride) { return (uint64_t{1} << 34) - token_stride; }

// The keys of a box of 8-bit V that is to be transposed. Pieces of 16 KB let loading and transposing overlap.
HOST_DEVICE constexpr int keys_of_a_piece(int step_keys, int dim_v) {
  return lesser(step_keys, dim_v > 128 ? 64 : 128);
}

struct KeyMap {
  TensorMap map;
  int token_step, head_step;  // along the inner axis

  struct Box {
    int row, inner, rewind;
  };

  // `count` tokens from `token` on, and zeros after them.
  HOST_DEVICE Box box(int token, int count, int head) const {
    if (count == 0) return {-kRowExtent, 0, 0};
    return {kRowExtent - count, (token + count) * token_step + head * head_step, kRowExtent};
  }
};

}  // namespace attngen::prefill::hopper
