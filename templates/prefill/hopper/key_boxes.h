// How TMA loads K and V without touching memory that is not in use.
//
// A zero weight does not cancel a NaN in V, and TMA writes zeros only outside a tensor, not past the end of a
// sequence or within a page. So the tensor map has two token axes with the same stride: (channel, row, token, head,
// outer). The row axis is exactly one box long, and a box that starts at row r keeps just its first `box - r`
// rows; at -r it loses its first r. The token axis then says where the data is. The map's base lies one box
// before the tensor, so that token coordinates stay positive.
#pragma once

#include "attention/tile.h"

namespace attngen::prefill::hopper {

struct KeyBox {
  int first_key;  // the first that is read; negative if none is
  int row;        // coordinate
  int box_keys;

  // The coordinate, given the place of `first_key` on the tensor's own token axis.
  HOST_DEVICE int token(int place) const { return place + box_keys - greater(row, 0); }
};

// The box that fills columns from `column` on. `walk_keys` sees to it that no box is cut at both ends.
HOST_DEVICE KeyBox key_box(attention::KeySpan span, int column, int box_keys) {
  const int start = span.first + column;
  const int begin = greater(start, span.begin), end = lesser(start + box_keys, span.end);
  if (begin >= end) return {-1, box_keys, box_keys};
  return {begin, begin > start ? start - begin : box_keys - (end - begin), box_keys};
}

}  // namespace attngen::prefill::hopper
