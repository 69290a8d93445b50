// mma_ABt and mma_AB on Blackwell, for 128 rows. They only start: tcgen05::commit tells a barrier of their
// end.
#pragma once

#include "device/ptx/tcgen05.cuh"
#include "device/swizzled_tile.h"

namespace attngen::ptx::tcgen05 {

// A place in tensor memory. Its base is read from shared memory at each use, and so takes no register.
struct Place {
  const uint32_t& base;
  int row, column;

  DEVICE operator uint32_t() const { return base + cell(row, column); }
};

// D = A Bᵀ, of two SwizzledTiles in shared memory.
template <Dtype kDtype, class ATile, class BTile>
DEVICE void mma_ABt(Place d, uint32_t a, uint32_t b) {
  UNROLL
  for (int slice = 0; slice < BTile::kChannels / (2 * kChunkChannels); ++slice) {
    multiply<is_8_bit(kDtype)>(d, shared_operand(a + ATile::offset(0, 2 * slice)),
                               shared_operand(b + BTile::offset(0, 2 * slice)),
                               instruction(kDtype, BTile::kRows, false), slice > 0);
  }
}

// D = A B, or D += A B, with A in tensor memory.
template <Dtype kDtype, class BTile>
DEVICE void mma_AB(Place d, Place a, uint32_t b, bool accumulate) {
  constexpr int kPacking = is_8_bit(kDtype) ? 2 : 1, kSliceRows = 16 * kPacking, kSliceCells = 8;
  UNROLL
  for (int slice = 0; slice < BTile::kRows / kSliceRows; ++slice) {
    multiply<is_8_bit(kDtype)>(d, a + kSliceCells * slice,
                               shared_operand(b + BTile::offset(slice * kSliceRows, 0), BTile::kSlabBytes),
                               instruction(kDtype, kPacking * BTile::kChannels, true),
                               accumulate || slice > 0);
  }
}

}  // namespace attngen::ptx::tcgen05
