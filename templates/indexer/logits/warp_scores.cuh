// A warp's logits by mma.sync in bfloat16, which holds both formats exactly. Its keys come straight from
// global memory, as two parts: two bands of 16 keys, or the two halves of the channels of one band of wide
// keys.
#pragma once

#include "device/products.cuh"
#include "indexer/logits/operands.cuh"
#include "indexer/logits/output.cuh"

namespace attngen::indexer {

constexpr int kWarpKeys = 32;

// The key whose logit `sum_heads` gives this lane.
DEVICE int key_of_lane() { return ptx::lane() % 4 * 8 + ptx::lane() / 4; }

// A lane's share of both parts. Keys that do not exist are zeros.
template <IndexFormat kFormat, bool kIsWide = false>
struct StoredKeys {
  Group<kFormat> groups[2][2] = {};  // part i, and its key 8 j + lane / 4

  // `slot_of(n)` gives the slot of key 8 n + lane / 4.
  template <class SlotOf>
  DEVICE StoredKeys(const Problem& problem, SlotOf slot_of) {
    const int group = ptx::lane() % 4;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      UNROLL
      for (int j = 0; j < 2; ++j) {
        const Slot slot = slot_of(kIsWide ? j : 2 * i + j);
        if (!slot.exists()) continue;
        groups[i][j].scales =
            *reinterpret_cast<const uint32_t*>(problem.k.scales.at(slot.page, slot.offset, 0));
        if (group * kGroupChannels < problem.dim)
          groups[i][j].load(problem.k.values.at(slot.page, slot.offset, 0) + kIsWide * i * kUsualChannels,
                            group);
      }
    }
  }

  DEVICE void widen(KeyFragments (&keys)[2], int dim) const {
    UNROLL
    for (int i = 0; i < 2; ++i) widen_keys(keys[i], groups[i], dim);
  }

  // Of key_of_lane.
  DEVICE float scale() const {
    if constexpr (kFormat == IndexFormat::fp4) return 1;
    const auto of = [&](int i) { return ptx::lane() & 1 ? groups[i][1].scales : groups[i][0].scales; };
    return fabsf(__uint_as_float(ptx::lane() & 2 ? of(1) : of(0)));
  }
};

// Lane 2 i + j of a quad gets the quad's total of sums[i][j].
DEVICE float quad_totals(const float (&sums)[2][2]) {
  const auto exchange = [](float lower, float upper, int distance) {
    const bool is_upper = threadIdx.x & distance;
    return (is_upper ? upper : lower) + __shfl_xor_sync(ptx::kAllLanes, is_upper ? lower : upper, distance);
  };
  return exchange(exchange(sums[0][0], sums[0][1], 1), exchange(sums[1][0], sums[1][1], 1), 2);
}

// One query against the warp's keys, eight heads at a time. Each lane gets one key's unscaled logit. The
// tiles are panels, or the halves of one wide panel.
template <bool kIsWide = false>
DEVICE float sum_heads(const Problem& problem, const WideQueries* tiles, const float* all_weights,
                       const KeyFragments (&keys)[2], int query) {
  constexpr int kBands = kIsWide ? 1 : 2;
  const int lane = ptx::lane(), first = query << problem.head_bits;
  float sums[2][2] = {};
#pragma unroll 2
  for (int column = first; column < first + problem.heads; column += 8) {
    // S = K Qᵀ, with a row for each key and a column for each head
    float scores[kBands][4] = {};
    UNROLL
    for (int half = 0; half < 2 / kBands; ++half) {
      const warp::Operand<WideQueries> queries{
          ptx::shared_address(tiles[column / kPanelColumns + half].bytes), column % kPanelColumns};
      warp::mma_ABt<Dtype::bf16>(scores, reinterpret_cast<const KeyFragments(&)[kBands]>(keys[half]),
                                 queries);
    }
    // sum += weight * ReLU(S)
    const float* weights = &all_weights[column + 2 * (lane % 4)];
    UNROLL
    for (int i = 0; i < 4 * kBands; ++i) {
      float& sum = sums[i / 4][i / 2 % 2];
      sum = add_head(sum, weights[i % 2], scores[i / 4][i % 4]);
    }
  }
  return quad_totals(sums);
}

}  // namespace attngen::indexer
