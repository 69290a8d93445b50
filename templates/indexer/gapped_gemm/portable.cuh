// The product on mma.sync. Operands are widened to fp16, which is exact, on their way to shared memory.
#pragma once

#include "device/products.cuh"
#include "device/ptx/shared.cuh"
#include "device/widen.cuh"
#include "indexer/gapped_gemm/accumulator.cuh"

namespace attngen::gapped_gemm::portable {

using Params = Problem;
using WideTile = SwizzledTile<kTileRows, kBlock>;
static_assert(kTileRows == kBlock);

constexpr int kWarpColumns = 64, kBands = 2;  // of a warp

struct Storage {
  WideTile a, b;
};

// One k-block of 128 rows of an operand, which waits in registers while the one before it is multiplied.
class Incoming {
 public:
  DEVICE void fetch(const Operand& operand, int first_row, int k_block, int depth) {
    const int channel = k_block * kBlock + part() * 16;
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      const int own_row = first_row + row(i);
      const auto* source =
          reinterpret_cast<const uint4*>(operand.values + own_row * operand.row_bytes + channel);
      bytes_[i] = own_row < operand.rows && channel < depth ? __ldg(source) : uint4{};
    }
  }

  // The two halves go to different slabs, free of bank conflicts. Both operands are permuted alike.
  DEVICE void widen_into(WideTile& tile) const {
    const uint32_t base = ptx::shared_address(&tile);
    UNROLL
    for (int i = 0; i < kLoads; ++i) {
      ptx::store_shared(base + WideTile::offset(row(i), part()), widened(bytes_[i].x, bytes_[i].y));
      ptx::store_shared(base + WideTile::offset(row(i), part() + kParts), widened(bytes_[i].z, bytes_[i].w));
    }
  }

 private:
  static constexpr int kParts = kBlock / 16, kLoads = kTileRows * kParts / kThreads;

  DEVICE static int part() { return threadIdx.x % kParts; }
  DEVICE static int row(int load) { return threadIdx.x / kParts + load * (kThreads / kParts); }

  // Widening reads NaN as 480. One NaN anywhere in a row spoils the same sums as the true one.
  DEVICE static uint4 widened(uint32_t low, uint32_t high) {
    const auto carries = [](uint32_t word) { return (word & 0x7f7f7f7f) + 0x01010101; };
    uint4 wide = Widen<Dtype::fp16>::bytes<KvDtype::fp8>(low, high);
    if ((carries(low) | carries(high)) & 0x80808080) wide.x = 0x7fff;
    return wide;
  }

  uint4 bytes_[kLoads];
};

// As warp::mma_ABt, but it adds the tiles' addresses after the swizzle, which saves the last free register.
DEVICE void mma_ABt(float (&d)[kBands][kWarpColumns / 2], const Storage& storage, int row, int column) {
  const int lane = ptx::lane();
  const uint32_t a_tile = ptx::shared_address(&storage.a), b_tile = ptx::shared_address(&storage.b);
  const uint32_t a_start = WideTile::offset(row + lane % 16, lane / 16);
  const uint32_t b_start = WideTile::offset(column + lane / 16 * 8 + lane % 8, lane / 8 % 2);
  UNROLL
  for (int chunk = 0; chunk < kBlock / kChunkChannels; chunk += 2) {
    uint32_t a[kBands][4], b[4];
    UNROLL
    for (int band = 0; band < kBands; ++band)
      ptx::load_matrices(a[band], a_tile + WideTile::advance(a_start, band * kBandRows, chunk));
    UNROLL
    for (int j = 0; j < kWarpColumns; j += 16) {
      ptx::load_matrices(b, b_tile + WideTile::advance(b_start, j, chunk));
      UNROLL
      for (int band = 0; band < kBands; ++band) warp::mma_16x16<Dtype::fp16>(d[band] + j / 2, a[band], b);
    }
  }
}

DEVICE void run(const Problem& problem) {
  auto& storage = ptx::shared_storage<Storage>();
  const int tiles_down = ceil_div(problem.a.rows, kTileRows), warp = threadIdx.x / 32;
  const int tile_row = blockIdx.x % tiles_down * kTileRows, tile_column = blockIdx.x / tiles_down * kBlock;
  const int warp_row = warp / 2 * kBands * kBandRows, warp_column = warp % 2 * kWarpColumns;
  const int row = tile_row + warp_row, column = tile_column + warp_column;

  Incoming a, b;
  const auto fetch = [&](int k_block) {
    a.fetch(problem.a, tile_row, k_block, problem.depth);
    b.fetch(problem.b, tile_column, k_block, problem.depth);
  };
  fetch(0);
  Accumulator<kWarpColumns> sums[kBands];
  NO_UNROLL
  for (int k_block = 0; k_block < problem.blocks; ++k_block) {
    __syncthreads();  // all warps have read the k-block before
    a.widen_into(storage.a);
    b.widen_into(storage.b);
    __syncthreads();
    fetch(k_block + 1);
    const float2 rows[] = {row_scales(problem.a, row, k_block),
                           row_scales(problem.a, row + kBandRows, k_block)};
    const float tile_scale = __ldg(problem.b.scale(tile_column / kBlock, k_block));
    // product = A Bᵀ
    float product[kBands][kWarpColumns / 2] = {};
    mma_ABt(product, storage, warp_row, warp_column);
    // D += a_scale * b_scale * product
    const auto column_scale = [&](int j) {
      return __ldg(problem.b.scale(lesser(column + j, problem.b.rows - 1), k_block));
    };
    UNROLL
    for (int band = 0; band < kBands; ++band) {
      if (problem.has_column_scales) {
        sums[band].add_by_column(product[band], rows[band], column_scale);
      } else {
        sums[band].add(product[band], rows[band], tile_scale);
      }
    }
  }
  UNROLL
  for (int band = 0; band < kBands; ++band) sums[band].write(problem, row + band * kBandRows, column);
}

}  // namespace attngen::gapped_gemm::portable
