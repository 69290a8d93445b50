#pragma once

#include "attention/decode/schedule.h"
#include "device/ptx/warp.cuh"

namespace attngen::decode {

// A block that is listed twice would count twice. One whole warp calls this, with shared memory to spare, in
// which it keeps a bit for each block.
template <int kWords>
DEVICE void check_key_list(const Problem& problem, Tile& tile, uint32_t (&seen)[kWords]) {
  const attention::KeyBlocks& blocks = problem.key_blocks;
  const int count = blocks.steps.ceiling(ceil_div(tile.keys.end, kStepKeys));
  const int32_t* list = key_list(blocks, tile);
  NO_UNROLL
  for (int first = 0; first < count; first += 32 * kWords) {
    const uint32_t span = lesser(count - first, 32 * kWords);
    NO_UNROLL
    for (uint32_t word = ptx::lane(); 32 * word < span; word += 32) seen[word] = 0;
    __syncwarp();
    NO_UNROLL
    for (int i = ptx::lane(); i < blocks.length; i += 32) {
      const uint32_t place = uint32_t(list[i]) - first, bit = 1u << place % 32;
      if (place >= span || !(atomicOr(&seen[place / 32], bit) & bit)) continue;
      problem.alarm.raise(blocks.per_query ? Demand::query_key_blocks : Demand::key_blocks,
                          tile.sequence.index, first + place);
      tile.spoil();
    }
    __syncwarp();
  }
}

}  // namespace attngen::decode
