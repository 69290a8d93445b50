// Reads the caller's block and bit masks.
#pragma once

#include "attention/parts/tile.h"
#include "device/fragment.h"

namespace attngen::attention {

// What a mask does to a rectangle of queries and keys.
struct MaskSummary {
  Block smallest = Block::by_bits, largest = Block::hidden;

  HOST_DEVICE bool hides_some() const { return smallest != Block::visible || largest != Block::visible; }
  HOST_DEVICE bool shows_some() const { return largest != Block::hidden; }
};

// For the heads, tokens and keys from `first` to `last`, both included.
template <int kLoadsAtOnce = 1>
HOST_DEVICE MaskSummary summarize(const CustomMask& mask, int sequence, Query first, Query last,
                                  int first_key, int last_key) {
  const int last_row = mask.block_tokens.quotient(last.token),
            last_column = mask.block_keys.quotient(last_key);
  const int last_head = mask.blocks.head_stride ? last.head : first.head;
  const int last_inside = lesser(last_column, mask.blocks.columns - 1);
  MaskSummary summary;
  if (last_row >= mask.blocks.rows || last_column >= mask.blocks.columns) summary.smallest = Block::hidden;
  NO_UNROLL
  for (int head = first.head; head <= last_head; ++head) {
    NO_UNROLL
    for (int row = mask.block_tokens.quotient(first.token); row <= lesser(last_row, mask.blocks.rows - 1);
         ++row) {
      const Block* blocks = mask.blocks.row<Block>(sequence, head, row);
      NO_UNROLL
      for (int column = mask.block_keys.quotient(first_key); column <= last_inside; column += kLoadsAtOnce) {
        UNROLL
        for (int i = 0; i < kLoadsAtOnce; ++i) {
          const Block block = blocks[lesser(column + i, last_inside)];
          summary.largest = greater(summary.largest, block),
          summary.smallest = lesser(summary.smallest, block);
        }
      }
    }
  }
  return summary;
}

// Of the bits of 32 keys, a lane has two in each byte. The product gathers them in the top one.
HOST_DEVICE uint32_t slots_of_word(int lane, uint32_t keys) {
  return (keys >> lane % 4 * 2 & 0x03030303) * 0x01041040 >> 24;
}

// A row of `count` words with a bit for each key, as a bit for each of a lane's slots from `first_key` on.
template <int kKeys>
HOST_DEVICE fragment::SlotBits<kKeys> slots_of_words(int lane, const uint32_t* words, int count,
                                                     int first_key) {
  const auto word = [&](int index) {
    return uint64_t{first_key / 32 + index < count ? words[first_key / 32 + index] : 0};
  };
  fragment::SlotBits<kKeys> slots = 0;
  UNROLL
  for (int i = 0; i < ceil_div(kKeys, 32); ++i) {
    const uint32_t keys = uint32_t((word(i + 1) << 32 | word(i)) >> first_key % 32);
    slots |= decltype(slots){slots_of_word(lane, keys)} << 8 * i;
  }
  return slots;
}

}  // namespace attngen::attention
