// Which of a step's pairs are visible, and which of them dropout keeps, as a bit for each of a lane's slots.
#pragma once

#include "attention/backward/items.h"
#include "attention/parts/dropout.h"
#include "device/fragment.h"
#include "device/ptx/warp.cuh"

namespace attngen::backward {

// A warp's 16 held rows against a step, as one lane sees them.
template <class Config>
struct Patch {
  static constexpr int kSlots = Config::kWidth / 4;

  const attention::Problem& problem;
  const Item& item;
  int first_row;
  Step step;

  DEVICE int held(int half) const { return item.first + first_row + fragment::row(ptx::lane(), half); }
  DEVICE int streamed(int slot) const { return step.first + fragment::column(ptx::lane(), slot); }
  DEVICE int token(int half, int slot) const { return Config::kHoldsKeys ? streamed(slot) : held(half); }
  DEVICE int key(int half, int slot) const { return Config::kHoldsKeys ? held(half) : streamed(slot); }

  // How far the key lies after the query, in slot 0, and what a slot adds to that.
  DEVICE int ahead(int half) const { return key(half, 0) - item.sequence.prefix() - token(half, 0); }
  DEVICE static constexpr int further(int slot) {
    return Config::kHoldsKeys ? -fragment::column(0, slot) : fragment::column(0, slot);
  }
};

DEVICE bool is_shown_by(const attention::CustomMask& mask, int sequence, int head, int token, int key) {
  using attention::Block;
  const Block block = mask.blocks.row<Block>(
      sequence, head, mask.block_tokens.quotient(token))[mask.block_keys.quotient(key)];
  const uint32_t word = mask.bits.data ? mask.bits.row<uint32_t>(sequence, head, token)[key / 32] : 0;
  return (block == Block::visible) | ((block == Block::by_bits) & word >> key % 32);
}

// They need no scores, so they can be worked out while those are being computed.
template <class Config>
struct Marks {
  uint32_t visible[2];  // if the step is masked
  uint32_t kept[2];     // if there is dropout

  DEVICE explicit Marks(const Patch<Config>& patch) {
    if (patch.step.is_masked) {
      UNROLL
      for (int half = 0; half < 2; ++half) visible[half] = in_band(patch, half);
      if constexpr (Config::kKeyRanges != Option::off || Config::kCustomMask != Option::off) {
        if (patch.problem.key_ranges.data || patch.problem.mask.blocks.data) follow_patterns(patch);
      }
    }
    if constexpr (Config::kDropout != Option::off) {
      if (enabled(Config::kDropout, patch.problem.dropout != 0)) draw(patch);
    }
  }

 private:
  static constexpr int kSlots = Patch<Config>::kSlots;

  DEVICE static uint32_t between(const Patch<Config>& patch, int first, int end) {
    const auto below = [&](int row) {
      return fragment::slots_below<Config::kWidth>(ptx::lane(), row - patch.step.first);
    };
    return below(end) & ~below(first);
  }

  DEVICE static bool exists(const Patch<Config>& patch, int half) {
    return patch.held(half) < patch.item.first + patch.item.count;
  }

  DEVICE static uint32_t in_band(const Patch<Config>& patch, int half) {
    const Item& item = patch.item;
    const Span span = Config::kHoldsKeys ? queries_of(patch.problem, item.sequence, patch.held(half))
                                         : keys_of(patch.problem, item.sequence, patch.held(half));
    return exists(patch, half) ? between(patch, span.first, lesser(span.end, item.end)) : 0;
  }

  // The loops are rolled to keep kernels small.
  DEVICE void follow_patterns(const Patch<Config>& patch) {
    const attention::Problem& problem = patch.problem;
    const Item& item = patch.item;
    const Sequence& sequence = item.sequence;
    uint32_t in_range[2] = {}, shown[2] = {};
#pragma unroll 2
    for (int slot = 0; slot < kSlots; ++slot) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int token = lesser(patch.token(half, slot), sequence.q_len - 1);
        const int key = lesser(patch.key(half, slot), sequence.kv_len - 1);
        if (enabled(Config::kKeyRanges, problem.key_ranges.data)) {
          const Span range = attention::key_range(problem, sequence, token);
          in_range[half] |= uint32_t(range.first <= key && key < range.end) << slot;
        }
        const bool is_shown = !enabled(Config::kCustomMask, problem.mask.blocks.data) ||
                              is_shown_by(problem.mask, sequence.index, patch.step.head, token, key);
        shown[half] |= uint32_t(is_shown) << slot;
      }
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t real = exists(patch, half) ? between(patch, item.begin, item.end) : 0;
      visible[half] = (visible[half] | in_range[half]) & shown[half] & real;
    }
  }

  DEVICE void draw(const Patch<Config>& patch) {
    const attention::Dropout dropout(patch.problem, patch.item.sequence.index, patch.step.head,
                                     patch.token(0, 0), patch.key(0, 0));
    UNROLL
    for (int half = 0; half < 2; ++half) {
      kept[half] = 0;
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const int row = fragment::row(0, half), column = fragment::column(0, slot);
        if (Config::kHoldsKeys ? dropout.keeps(column, row) : dropout.keeps(row, column))
          kept[half] |= 1u << slot;
      }
    }
  }
};

}  // namespace attngen::backward
