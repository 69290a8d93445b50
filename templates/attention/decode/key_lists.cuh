#pragma once

#include "attention/decode/schedule.h"
#include "attention/parts/band.cuh"

namespace attngen::decode {

// The keys of a step along the tile's list; none if the entry is to be skipped. Where blocks share the step,
// the span holds only for the block in which `column` lies.
DEVICE attention::KeySpan listed_span(const attention::KeyBlocks& blocks, const Tile& tile, int step,
                                      int column) {
  const bool is_shared = blocks.step_blocks > 1;
  const int place = is_shared ? step * kStepKeys + column : step;
  const Divisor unit = is_shared ? blocks.size : blocks.steps;
  const int index = unit.quotient(place), into_block = place - index * unit.value;
  if (index >= blocks.length) return {};
  const int64_t start = int64_t{key_list(blocks, tile)[index]} * blocks.size.value;
  const int64_t first = start + (is_shared ? 0 : into_block * kStepKeys);
  if (first < 0 || first + kStepKeys <= tile.keys.begin || first >= tile.keys.end) return {};
  return {int(first) + (is_shared ? into_block - column : 0),
          lesser(int(start) + blocks.size.value, tile.keys.end)};
}

// The mask of a step that blocks share. A lane's two neighbouring columns always lie in one block.
template <class Config, class Rules>
DEVICE typename Rules::StepMask mask_of_blocks(const Rules& rules, int step) {
  const auto& band = rules.band();
  typename Rules::StepMask mask{{}, true};
  UNROLL
  for (int pair = 0; pair < 2; ++pair) {
    const attention::KeySpan span =
        listed_span(band.problem.key_blocks, band.tile, step, fragment::column(ptx::lane(), 2 * pair));
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int position = band.tile.sequence.prefix() + band.query(half).token;  // there is no tree
      const attention::KeySpan reach = attention::reach_of<Config>(band.problem, position);
      mask.visible[half] |= band.between(span, reach.first, lesser(reach.end, span.end)) & 3 << 2 * pair;
    }
  }
  return mask;
}

// A block that is listed twice would count twice. One whole warp calls this, with shared memory to spare, in
// which it keeps a bit for each block.
template <int kWords>
DEVICE void check_key_list(const Problem& problem, Tile& tile, uint32_t (&seen)[kWords]) {
  const attention::KeyBlocks& blocks = problem.key_blocks;
  const int count = blocks.size.ceiling(tile.keys.end);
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
