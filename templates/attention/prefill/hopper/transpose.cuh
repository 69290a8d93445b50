// Turns 8-bit V from rows of keys into rows of channels. Each 16 keys come out in the order
// 0 1 8 9 2 3 10 11 4 5 12 13 6 7 14 15, in which the lanes of an accumulator hold their weights.
#pragma once

#include "attention/prefill/hopper/storage.cuh"

namespace attngen::prefill::hopper {

constexpr int kTransposedKeys = 32;  // by one warp at a time

// Transposes kGroups times 32 keys. kAtOnce trades registers for speed. So does kUnrolls, which halves the
// instructions, any of which may delay a consumer's.
template <int kAtOnce, int kGroups = 1, bool kUnrolls = false, class Landed, class Transposed>
DEVICE void transpose_keys(const Landed& landed, int first_row, Transposed& transposed, int first_key) {
  constexpr int kChunks = Landed::kChannels / kChunkChannels, kUnrolled = kUnrolls ? kChunks : 1;
  const int lane = ptx::lane(), matrix = lane / 8, row = lane % 8;
  // A lane reads two neighbouring channels. Half of the lanes store the odd one first, which avoids bank
  // conflicts.
  const uint32_t first_pick = lane < 16 ? 0x6420 : 0x7531, second_pick = first_pick ^ 0x1111;
  const uint32_t from = ptx::shared_address(&landed) + Landed::offset(first_row + lane, 0);
  const uint32_t to = ptx::shared_address(&transposed) +
                      Transposed::offset(2 * row + (row / 4 ^ matrix % 2), first_key / 16 + matrix / 2);
#pragma unroll kUnrolled
  for (int first = 0; first < kChunks; first += kAtOnce / kGroups) {
    uint32_t pairs[kAtOnce][4];
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      ptx::load_matrices_transposed(
          pairs[i], Landed::advance(from, i % kGroups * kTransposedKeys, first + i / kGroups));
    }
    UNROLL
    for (int i = 0; i < kAtOnce; ++i) {
      const auto pick = [&](int at, uint32_t bytes) {
        return ptx::permute_bytes(pairs[i][at], pairs[i][at + 1], bytes);
      };
      ptx::store_matrices(
          Transposed::advance(to, 16 * (first + i / kGroups), i % kGroups * kTransposedKeys / 16),
          {pick(0, first_pick), pick(0, second_pick), pick(2, first_pick), pick(2, second_pick)});
    }
  }
}

// The whole block calls this, before its first barrier.
template <class Config>
DEVICE void write_rows_of_ones(Storage<Config>& storage) {
  using VBuffer = typename Storage<Config>::VBuffer;
  constexpr uint32_t kOnes = 0x38383838;
  static_assert(Config::kThreads >= 8 * 8 * VBuffer::kSlabs);
  if (threadIdx.x >= 8 * 8 * VBuffer::kSlabs) return;
  UNROLL
  for (VBuffer& stage : storage.v) {
    ptx::store_shared(
        ptx::shared_address(&stage) + VBuffer::offset(Config::kDimV + threadIdx.x % 8, threadIdx.x / 8),
        {kOnes, kOnes, kOnes, kOnes});
  }
  ptx::fence_async_proxy();
}

// The loop of each warp that transposes what TMA brings.
template <class Config>
DEVICE void transpose_values(Storage<Config>& storage, int index) {
  constexpr int kLandedKeys = Storage<Config>::kLandedKeys, kPieces = Config::kKeys / kLandedKeys;
  static_assert(Config::kKeys % kLandedKeys == 0);
  auto& pieces = storage.landed_pipeline;
  constexpr int kOwnKeys = kLandedKeys / Storage<Config>::kTransposingWarps;
  const int first_row = index * kOwnKeys;
  for (uint32_t use = 0;; ++use) {
    const uint32_t step_use = use / kPieces, piece = use % kPieces;
    pieces.wait_full(use);
    if (storage.landed_end == use) return;
    if (piece == 0) storage.v_pipeline.wait_empty(step_use);
    transpose_keys<2, kOwnKeys / kTransposedKeys, true>(storage.landed[pieces.stage(use)], first_row,
                                                        storage.v[storage.v_pipeline.stage(step_use)],
                                                        piece * kLandedKeys + first_row);
    pieces.release(use);
    if (piece + 1 != kPieces) continue;
    ptx::fence_async_proxy();
    storage.v_pipeline.full(step_use).arrive();
  }
}

}  // namespace attngen::prefill::hopper
