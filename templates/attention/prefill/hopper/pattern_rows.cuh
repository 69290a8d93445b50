// What a consumer warp keeps at hand of a mask or a distance bias, so that no step waits for global memory.
// Each class serves the steps that it can, and leaves the others to ScoreRules.
#pragma once

#include "attention/parts/scores.cuh"
#include "attention/prefill/work.cuh"

namespace attngen::prefill::hopper {

// The words of a bit mask, loaded a step ahead. Two lanes share a row.
template <class Config>
class BitRows {
 public:
  static constexpr bool kExist = Config::kCustomMask != Option::off && Config::kKeys % 64 == 0;
  using Bits = fragment::SlotBits<Config::kKeys>;

  // Rows past the sequence stand in for its last one, and likewise words past the mask.
  DEVICE void request(const Problem& problem, const Tile& tile, int first_row, int first_key) {
    const Matrices& bits = problem.mask.bits;
    const attention::Query query = tile.query(first_row + ptx::lane() % 16);
    const uint32_t* words =
        bits.row<uint32_t>(tile.sequence.index, query.head, lesser(query.token, tile.sequence.q_len - 1));
    UNROLL
    for (int i = 0; i < kLaneWords; ++i)
      words_[i] = __ldg(words + lesser(first_key / 32 + ptx::lane() / 16 * kLaneWords + i, bits.columns - 1));
  }

  DEVICE Bits visible(int half) const {
    Bits slots = 0;
    UNROLL
    for (int i = 0; i < 2 * kLaneWords; ++i) {
      const int holder = fragment::row(ptx::lane(), half) + i / kLaneWords * 16;
      slots |= Bits{attention::slots_of_word(ptx::lane(), ptx::broadcast(words_[i % kLaneWords], holder))}
               << 8 * i;
    }
    return slots;
  }

 private:
  static constexpr int kLaneWords = greater(Config::kKeys / 64, 1);

  uint32_t words_[kLaneWords];
};

// Beyond its table's reach, a distance bias adds one value to all of a row's scores in a step.
template <class Config>
class FarSteps {
 public:
  // Then nothing else stands between the products and the softmax.
  static constexpr bool kExist =
      Config::kDistanceBias == Option::on && Config::kBias == Option::off && Config::kAlibi == Option::off &&
      Config::kSoftcapping == Option::off && Config::kRing == Option::off && !Config::kSkipsSoftmax &&
      !Config::kDropout && Config::kStagingBytes > 0 && !attention::VariantRules<Config>::kExists;

  // Each lane keeps its two rows' first and last bias in `space`, as three consumers have no registers for
  // them.
  DEVICE void find(const Problem& problem, const Tile& tile, int first_row, void* space) {
    const attention::DistanceBias& table = problem.distance_bias;
    const int origin = tile.sequence.prefix() - tile.keys.begin,
              reach = lesser(table.reach, attention::kUnbounded);
    const int lowest = origin + tile.query(first_row).token,
              highest = origin + tile.query(first_row + 15).token;
    near_begin_ = ptx::uniform(greater(lowest - reach + 1, 0) / Config::kKeys);
    near_end_ = ptx::uniform(ceil_div(greater(highest + reach, 0), Config::kKeys));
    const auto bias = [&](int half, int column) {
      const int head = tile.query(first_row + fragment::row(ptx::lane(), half)).head;
      return __ldg(table.data + head * table.head_stride + column) * kLog2E;
    };
    UNROLL
    for (int side = 0; side < 2; ++side)
      place(space, side) = {bias(0, 2 * side * table.reach), bias(1, 2 * side * table.reach)};
  }

  DEVICE bool include(int step) const { return step < near_begin_ || step >= near_end_; }
  // Of the two rows, in base 2.
  DEVICE float2 bias(int step, void* space) const { return place(space, step >= near_begin_); }

 private:
  DEVICE static float2& place(void* space, int side) {
    return static_cast<float2*>(space)[32 * side + ptx::lane()];
  }

  int near_begin_, near_end_;
};

}  // namespace attngen::prefill::hopper
