// Lists of words, which are runs of tokens.
#pragma once

#include <cstdint>

#include "device/macros.h"

namespace attngen::decoder {

struct Word {
  const int32_t* tokens;
  int length;

  HOST_DEVICE int last() const { return tokens[length - 1]; }
  HOST_DEVICE Word without_last() const { return {tokens, length - 1}; }
};

HOST_DEVICE bool ends_with(const int32_t* history, int length, Word word) {
  if (word.length > length) return false;
  for (int back = 1; back <= word.length; ++back)
    if (history[length - back] != word.tokens[word.length - back]) return false;
  return true;
}

// [slots, 2, width]: all tokens of a slot's words, then where each word ends, padded with -1. Strides count
// elements. An absent list has a width of 0.
struct WordLists {
  const int32_t* data;
  int64_t slot_stride, row_stride;
  int width;

  HOST_DEVICE const int32_t* tokens(int slot) const { return data + slot * slot_stride; }
  HOST_DEVICE const int32_t* ends(int slot) const { return tokens(slot) + row_stride; }

  // Has a length of 0 in the padding.
  HOST_DEVICE Word word(int slot, int index) const {
    const int begin = index ? ends(slot)[index - 1] : 0, end = ends(slot)[index];
    return 0 <= begin && begin < end && end <= width ? Word{tokens(slot) + begin, end - begin} : Word{};
  }

  // Whether the history ends with a word. Threads can share the words out by `first` and `step`.
  HOST_DEVICE bool any_ends(int slot, const int32_t* history, int length, int first = 0, int step = 1) const {
    for (int index = first; index < width; index += step)
      if (const Word each = word(slot, index); each.length && ends_with(history, length, each)) return true;
    return false;
  }
};

}  // namespace attngen::decoder
