// How TMA loads K and V without touching memory that is not in use.
//
// A zero weight does not cancel a NaN in V, and TMA writes zeros only outside a tensor, not past the end of a
// sequence or within a page. So the tensor map has the axes (channel, row, inner, outer, rewind):
//
//  - `inner` and `outer` say where the data is: token and head as one offset, and the sequence or page.
//  - `row` steps through a box's tokens, and exists to be left. A box that starts at row -z begins with z rows of
//    zeros. One that starts at kRowExtent - n has zeros after n rows.
//  - Starting there adds kRowExtent tokens to the address, and `rewind` takes them off again: its stride times
//    kRowExtent is 2^64 less that much. (A base before the tensor would be simpler, but the hardware touches the
//    base for rows that are out of bounds.)
#pragma once

#include "attention/tile.h"
#include "common/tensor_map.h"

namespace attngen::prefill::hopper {

constexpr int kRowExtent = 1 << 30;

constexpr uint64_t rewind_stride(uint64_t token_stride) { return (uint64_t{1} << 34) - token_stride; }

struct KeyBox {
  int first_key;  // the first that is read; negative if none is
  int row;

  HOST_DEVICE int rewind() const { return row > 0 ? kRowExtent : 0; }
  // How many tokens past `first_key` the inner coordinate must point.
  HOST_DEVICE int lead() const { return rewind() - greater(row, 0); }
};

// The box that fills columns from `column` on. `walk_keys` sees to it that no box is cut at both ends.
HOST_DEVICE KeyBox key_box(attention::KeySpan span, int column, int box_keys) {
  const int start = span.first + column;
  const int begin = greater(start, span.begin), end = lesser(start + box_keys, span.end);
  if (begin >= end) return {-1, -box_keys};
  return {begin, end == start + box_keys ? start - begin : kRowExtent - (end - begin)};
}

struct KeyMap {
  TensorMap map;
  int token_step, head_step;  // along the inner axis
};

}  // namespace attngen::prefill::hopper
