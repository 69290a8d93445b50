// What the Hopper kernels keep in shared memory, and how a band of D leaves through it.
#pragma once

#include "device/products.cuh"
#include "device/ptx/tma_store.cuh"
#include "device/swizzled_tile.h"
#include "indexer/gapped_gemm/accumulator.cuh"
#include "indexer/gapped_gemm/hopper_params.h"

namespace attngen::gapped_gemm::hopper {

template <class Spec>
struct Config {
  // A stage holds one k-block of a tile: of B in a lone block, and of both operands in a pair.
  static constexpr int kStagesOfB = Spec::b_stages, kPairStages = Spec::pair_stages;
  // A pair's scales come for a run of so many k-blocks, as a row's are often neighbours.
  static constexpr int kRunBlocks = Spec::scale_run;
  static constexpr int kStrips = Spec::strips;  // see Squares
};

using Staging = SwizzledTile<kStoreRows, kBlock>;  // a band of D on its way out
using Fp8Tile = SwizzledTile<kBlock, kBlock / 2>;  // a tile counts 16-bit channels
using Fp8Rows = warpgroup::Operand<Fp8Tile>;

// Serves any heads and alignment. The band passes through the staging tile as floats, a slab at a time, so
// that a lane keeps its two columns.
DEVICE void store_by_lanes(const Problem& problem, const Accumulator<kBlock>& sum, Staging& staging, int row,
                           int column) {
  auto& pairs = reinterpret_cast<float2(&)[kStoreRows][kStoreColumns / 2]>(staging);
  static_assert(sizeof pairs == sizeof staging);
  const int lane = ptx::lane(), rows = lesser(kStoreRows, problem.a.rows - row);
  UNROLL
  for (int slab = 0; slab < Staging::kSlabs; ++slab) {
    const float* values = sum.values + slab * kStoreColumns / 2;
    __syncwarp();
    UNROLL
    for (int i = 0; i < kStoreColumns / 2; i += 2)
      pairs[lane / 4 + (i & 2) * 4][(i / 4 * 4) ^ lane] = {values[i], values[i + 1]};
    __syncwarp();
    NO_UNROLL
    for (int i = 0; i < rows; ++i)
      write_pair(problem, row + i, column + slab * kStoreColumns + 2 * lane, pairs[i][lane ^ i % 8 * 4]);
  }
}

// Each warp stores its own rows, so warps never wait for one another. A staging tile that `is_free` is
// known to have no store under way.
DEVICE void store(const Params& params, const Accumulator<kBlock>& sum, Staging& staging, int row, int column,
                  bool is_free = false) {
  if (!params.stores_by_tma) return store_by_lanes(params.problem, sum, staging, row, column);
  const int lane = ptx::lane();
  const uint32_t base = ptx::shared_address(&staging), from = Staging::offset(lane % 16, lane / 16);
  if (lane == 0 && !is_free) ptx::wait_for_store_sources();
  __syncwarp();
  UNROLL
  for (int i = 0; i < sum.kSize; i += 8) {
    ptx::store_matrices(base + Staging::advance(from, 0, i / 4),
                        {sum.bf16_pair(i), sum.bf16_pair(i + 2), sum.bf16_pair(i + 4), sum.bf16_pair(i + 6)});
  }
  ptx::fence_async_proxy();
  __syncwarp();
  if (lane != 0) return;
  UNROLL
  for (int slab = 0; slab < Staging::kSlabs; ++slab) {
    // Columns past the product's last are placed past the output's, and dropped.
    ptx::tma_store(params.out, {params.problem.heads.place(column + slab * kStoreColumns), row},
                   base + slab * Staging::kSlabBytes, ptx::Eviction::normal);
  }
  ptx::commit_stores();
}

}  // namespace attngen::gapped_gemm::hopper
