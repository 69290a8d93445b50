// Matrix products: mma_ABt is D = A Bᵀ, and mma_AB is D = A B.
//
// D is an accumulator in registers, laid out as fragment.h says. One instruction takes a slice of the inner
// dimension that is 32 bytes deep. An A in registers is an array of slices, with four registers for each.
#pragma once

#include "device/ptx/mma.cuh"
#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"
#include "device/ptx/wgmma.cuh"
#include "device/swizzled_tile.h"

namespace attngen {

constexpr int kWarpgroupThreads = 128, kWarpgroupRows = 64;
constexpr int kSliceChannels = 16;  // of 16 bits; a SwizzledTile counts 8-bit channels in pairs

// Whether the inner dimension runs along the channels of a tile, as in Q and K, or down its rows, as in V.
enum class Inner { channels, rows };

// Products of 64 rows on wgmma (SM90). They only start: D may not be touched before `mma_wait`. The kernel's
// source renders the instructions that it needs from ptx/wgmma.cuh.j2.
namespace warpgroup {

// A SwizzledTile in shared memory.
template <class Tile, Inner kInner = Inner::channels>
class Operand {
 public:
  static constexpr int kSlices = (kInner == Inner::rows ? Tile::kRows : Tile::kChannels) / kSliceChannels;

  DEVICE explicit Operand(uint32_t address)
      : descriptor_(address, kInner == Inner::rows ? Tile::kSlabBytes : 16) {}

  // The operand that starts so much further on, such as at a later row or stage.
  DEVICE Operand after(uint32_t bytes) const {
    Operand later = *this;
    later.offset_ += bytes;
    return later;
  }
  DEVICE uint64_t operator[](int slice) const {
    return descriptor_.at(offset_ + (kInner == Inner::rows ? Tile::offset(kSliceChannels * slice, 0)
                                                           : Tile::offset(0, 2 * slice)));
  }

 private:
  ptx::Descriptor descriptor_;
  uint32_t offset_ = 0;
};

// An A whose first slices are in registers, and for whose others `rest[i]` gives descriptors.
template <int kHeld, class Rest>
struct PartlyHeld {
  const uint32_t (&held)[kHeld][4];
  Rest rest;
};

namespace detail {

template <class A>
constexpr int kHeldSlices = 0;
template <int kHeld, class Rest>
constexpr int kHeldSlices<PartlyHeld<kHeld, Rest>> = kHeld;

template <Dtype kDtype, class D, class A, class Tile, Inner kInner>
DEVICE void mma(D& d, const A& a, const Operand<Tile, kInner>& b, bool accumulate) {
  constexpr bool kTransposesB = kInner == Inner::rows;
  ptx::pin(d);
  ptx::wgmma_fence();
  UNROLL
  for (int slice = 0; slice < b.kSlices; ++slice) {
    if constexpr (kHeldSlices<A> == 0) {
      ptx::wgmma<kDtype, kTransposesB>(d, a[slice], b[slice], slice > 0 || accumulate);
    } else if (slice < kHeldSlices<A>) {
      ptx::wgmma<kDtype, kTransposesB>(d, a.held[slice], b[slice], slice > 0 || accumulate);
    } else {
      ptx::wgmma<kDtype, kTransposesB>(d, a.rest[slice - kHeldSlices<A>], b[slice], true);
    }
  }
  ptx::wgmma_commit();
}

}  // namespace detail

// Starts D = A Bᵀ, or D += A Bᵀ. A is an Operand, registers, or PartlyHeld.
template <Dtype kDtype, class D, class A, class Tile>
DEVICE void mma_ABt(D& d, const A& a, const Operand<Tile, Inner::channels>& b, bool accumulate = false) {
  detail::mma<kDtype>(d, a, b, accumulate);
}

// Starts D = A B, or D += A B. The hardware has this for 16-bit dtypes only.
template <Dtype kDtype, class D, class A, class Tile>
DEVICE void mma_AB(D& d, const A& a, const Operand<Tile, Inner::rows>& b, bool accumulate = false) {
  detail::mma<kDtype>(d, a, b, accumulate);
}

// Returns once D is complete. kPending products started after it may still be running.
template <int kPending = 0, class D>
DEVICE void mma_wait(D& d) {
  ptx::wgmma_wait<kPending>();
  ptx::pin(d);
}

}  // namespace warpgroup

// Products of 16-bit operands on mma.sync (SM80 and later), which always add to D. D has one or more bands of
// 16 rows, and they share each read of B.
namespace warp {

// A SwizzledTile in shared memory, from `first_row` on.
template <class Tile>
struct Operand {
  uint32_t address;
  int first_row = 0;

  // What this lane gives ldmatrix for the first 16 rows and channels. Its four matrices go down and then
  // across, or across and then down.
  DEVICE uint32_t down_first() const {
    const int lane = ptx::lane();
    return address + Tile::offset(first_row + lane % 16, lane / 16);
  }
  DEVICE uint32_t across_first() const {
    const int lane = ptx::lane();
    return address + Tile::offset(first_row + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  }
};

// One slice of one band, for the 16 columns that start at `d`.
template <Dtype kDtype>
DEVICE void mma_16x16(float* d, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
  ptx::mma<kDtype>(d, a, b[0], b[1]);
  ptx::mma<kDtype>(d + 4, a, b[2], b[3]);
}

// D += A Bᵀ. `d(band)` gives a band of D.
template <Dtype kDtype, int kBands, class D, class ATile, class BTile>
DEVICE void mma_ABt(D d, Operand<ATile> a, Operand<BTile> b) {
  const uint32_t a_start = a.down_first(), b_start = b.across_first();
  UNROLL
  for (int chunk = 0; chunk < BTile::kChannels / kChunkChannels; chunk += 2) {
    uint32_t a_slice[kBands][4], b_slice[4];
    UNROLL
    for (int band = 0; band < kBands; ++band)
      ptx::load_matrices(a_slice[band], ATile::advance(a_start, 16 * band, chunk));
    UNROLL
    for (int column = 0; column < BTile::kRows; column += 16) {
      ptx::load_matrices(b_slice, BTile::advance(b_start, column, chunk));
      UNROLL
      for (int band = 0; band < kBands; ++band)
        mma_16x16<kDtype>(d(band) + column / 2, a_slice[band], b_slice);
    }
  }
}

// D += A B
template <Dtype kDtype, int kBands, int kSize, int kSlices, class BTile>
DEVICE void mma_AB(float (&d)[kBands][kSize], const uint32_t (&a)[kBands][kSlices][4], Operand<BTile> b) {
  const uint32_t b_start = b.down_first();
  UNROLL
  for (int slice = 0; slice < kSlices; ++slice) {
    UNROLL
    for (int chunk = 0; chunk < 2 * kSize / kChunkChannels; chunk += 2) {
      uint32_t b_slice[4];
      ptx::load_matrices_transposed(b_slice, BTile::advance(b_start, kSliceChannels * slice, chunk));
      UNROLL
      for (int band = 0; band < kBands; ++band)
        mma_16x16<kDtype>(d[band] + 4 * chunk, a[band][slice], b_slice);
    }
  }
}

// D += A Bᵀ, for just 8 rows of B
template <Dtype kDtype, int kBands, int kSlices, class BTile>
DEVICE void mma_ABt(float (&d)[kBands][4], const uint32_t (&a)[kBands][kSlices][4], Operand<BTile> b) {
  const uint32_t b_start = BTile::offset(b.first_row + ptx::lane() % 8, ptx::lane() / 8);
  UNROLL
  for (int slice = 0; slice < kSlices; slice += 2) {
    uint32_t two_slices[4];
    ptx::load_matrices(two_slices, b.address + BTile::advance(b_start, 0, 2 * slice));
    UNROLL
    for (int i = 0; i < 2 * kBands; ++i) {
      const int band = i % kBands, which = i / kBands;
      ptx::mma<kDtype>(d[band], a[band][slice + which], two_slices[2 * which], two_slices[2 * which + 1]);
    }
  }
}

// This warp's part of a tile whose channels are divided between each kWarps neighbouring warps. The product's
// other operands say how many channels that is.
template <class Tile, int kWarps>
struct ChannelRange {
  const Tile& tile;

  DEVICE static int index() { return threadIdx.x / 32 % kWarps; }
};

// D += A Bᵀ, for one band
template <Dtype kDtype, int kSize, int kSlices, class BTile, int kWarps>
DEVICE void mma_ABt(float (&d)[kSize], const uint32_t (&a)[kSlices][4], ChannelRange<BTile, kWarps> b) {
  const int lane = ptx::lane();
  UNROLL
  for (int slice = 0; slice < kSlices; ++slice) {
    const int chunk = b.index() * kSlices * kSliceChannels / kChunkChannels + 2 * slice + lane / 8 % 2;
    const uint32_t b_start = ptx::shared_address(&b.tile) + BTile::offset(lane / 16 * 8 + lane % 8, chunk);
    UNROLL
    for (int column = 0; column < 2 * kSize; column += 16) {
      uint32_t b_slice[4];
      ptx::load_matrices(b_slice, b_start + column * kSlabRowBytes);
      mma_16x16<kDtype>(d + column / 2, a[slice], b_slice);
    }
  }
}

// D += A B, for one band
template <Dtype kDtype, int kSize, int kSlices, class BTile, int kWarps>
DEVICE void mma_AB(float (&d)[kSize], const uint32_t (&a)[kSlices][4], ChannelRange<BTile, kWarps> b) {
  UNROLL
  for (int i = 0; i < kSize / 8; ++i) {
    const int chunk = b.index() * 2 * kSize / kChunkChannels + 2 * i + ptx::lane() / 16;
    const uint32_t b_start = ptx::shared_address(&b.tile) + BTile::offset(ptx::lane() % 16, chunk);
    UNROLL
    for (int row = 0; row < kSlices * kSliceChannels; row += kSliceChannels) {
      uint32_t b_slice[4];
      ptx::load_matrices_transposed(b_slice, b_start + row * kSlabRowBytes);
      mma_16x16<kDtype>(d + 8 * i, a[row / kSliceChannels], b_slice);
    }
  }
}

}  // namespace warp
}  // namespace attngen
