// Which elements of a 16-row accumulator a lane holds, for mma.sync and wgmma alike: two rows (its "halves"),
// and in each the same two columns of every eight (its "slots").
#pragma once

#include <cstdint>
#include <type_traits>

#include "device/arithmetic.h"

namespace attngen::fragment {

HOST_DEVICE constexpr int row(int lane, int half) { return lane / 4 + 8 * half; }
HOST_DEVICE constexpr int column(int lane, int slot) { return slot / 2 * 8 + lane % 4 * 2 + slot % 2; }
HOST_DEVICE constexpr int element(int half, int slot) { return slot / 2 * 4 + half * 2 + slot % 2; }

template <int kColumns>
using SlotBits = std::conditional_t<(kColumns > 128), uint64_t, uint32_t>;

// A bit for each of the lane's slots whose column is below `limit`.
template <int kColumns>
HOST_DEVICE SlotBits<kColumns> slots_below(int lane, int limit) {
  using Bits = SlotBits<kColumns>;
  const int reach = clamp(limit - lane % 4 * 2, 0, kColumns);
  const int count = reach / 8 * 2 + lesser(reach % 8, 2);
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(Bits) == 4) return __funnelshift_lc(~0u, 0, count);
#endif
  return count == 8 * sizeof(Bits) ? ~Bits{0} : (Bits{1} << count) - 1;
}

}  // namespace attngen::fragment
