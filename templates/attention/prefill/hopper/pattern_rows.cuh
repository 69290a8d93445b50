// What a consumer warp keeps at hand of a bias or a mask, so that no step waits for global memory. Each class
// serves the steps that it can, leaves the others to ScoreRules, and serves none in a kernel without its
// option.
#pragma once

#include "attention/parts/gather.cuh"
#include "attention/parts/scores.cuh"
#include "attention/prefill/work.cuh"

namespace attngen::prefill::hopper {

// The row of the warp whose address this lane holds. Rows past the sequence stand in for its last one.
DEVICE attention::Query query_of_lane(const Tile& tile, int first_row) {
  const attention::Query query = tile.query(first_row + ptx::lane() % 16);
  return {lesser(query.token, tile.sequence.q_len - 1), query.head};
}

// Copies the next step's 16-bit bias to shared memory, if its rows are aligned.
template <class Config>
class BiasRows {
 public:
  template <class Staging>
  DEVICE void request(const Problem& problem, const Tile& tile, int first_row, int step, Staging& staging) {
    const Matrices& bias = problem.bias;
    address_ = 0;
    if (!problem.bias_is_aligned || step < 0) return;
    const attention::KeySpan span = tile.keys.span(step, Config::kKeys);
    if (ptx::uniform(span.end == 0 || span.first % kChunkChannels ||
                     span.first + Config::kKeys > bias.columns))
      return;
    const attention::Query query = query_of_lane(tile, first_row);
    const char* row = bias.row<char>(tile.sequence.index, query.head, query.token) + 2 * span.first;
    using Buffer = SwizzledTile<16, Config::kKeys>;
    static_assert(sizeof(Buffer) <= sizeof staging);
    __syncwarp();
    attention::RowGather<Buffer, 16, Config::kDtype>(reinterpret_cast<Buffer&>(staging), 0)
        .start(row, Config::kKeys);
    if (span.first >= Config::kKeys) ptx::prefetch_to_l2(row - (1 + ptx::lane() / 16) * Config::kKeys);
    address_ = ptx::uniform(ptx::shared_address(&staging));
  }

  // Of the copy, or 0.
  DEVICE uint32_t address() const { return address_; }

 private:
  uint32_t address_ = 0;
};

// Loads the next step's words of a bit mask, if nothing else hides any of its keys. Two lanes share a row.
template <class Config>
class BitRows {
 public:
  // Beside all other options, only a narrow output leaves the registers.
  static constexpr bool kExist = enabled(Config::kCustomMask, Config::kDimV <= 64) && Config::kKeys % 64 == 0;
  using Bits = fragment::SlotBits<Config::kKeys>;

  DEVICE void request(const Problem& problem, const Work<Config>& work, int first_row, int step) {
    const Tile& tile = work.tile;
    are_loaded_ = false;
    if (!problem.mask.bits.data || step < 0 || !ptx::uniform(work.steps.is_by_bits(step))) return;
    const int first_key = tile.keys.span(step, Config::kKeys).first;
    if (ptx::uniform(tile.keys.needs_mask(step) || first_key % 32)) return;
    const attention::Query query = query_of_lane(tile, first_row);
    const uint32_t* words = problem.mask.bits.row<uint32_t>(tile.sequence.index, query.head, query.token);
    UNROLL
    for (int i = 0; i < kLaneWords; ++i)
      words_[i] = __ldg(words + first_key / 32 + ptx::lane() / 16 * kLaneWords + i);
    are_loaded_ = true;
  }

  DEVICE bool are_loaded() const { return are_loaded_; }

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

  bool are_loaded_ = false;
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
