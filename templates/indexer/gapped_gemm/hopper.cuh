// The product on Hopper: persistent blocks of a loading warp and three warpgroups of 64 rows. The three drift
// apart, so one's scaling and stores hide behind the others' wgmma.
#pragma once

#include "device/products.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/tma_store.cuh"
#include "device/swizzled_tile.h"
#include "indexer/gapped_gemm/accumulator.cuh"
#include "indexer/gapped_gemm/hopper_params.h"

namespace attngen::gapped_gemm::hopper {

constexpr int kStagesOfA = 4, kStagesOfB = 5, kConsumerWarps = kConsumers * 4;

using Staging = SwizzledTile<kStoreRows, kBlock>;

struct Storage {
  alignas(1024) unsigned char a[kStagesOfA][kTileRows * kBlock];
  unsigned char b[kStagesOfB][kBlock * kBlock];
  Staging staging[kConsumerWarps];
  float b_scales[kStagesOfB][kBlock];
  // Full: the copy's bytes, and for B each loading lane's scales. Empty: one lane of each consumer warp.
  ptx::Pipeline<kStagesOfA> a_ring;
  ptx::Pipeline<kStagesOfB> b_ring;
};

struct Step {
  int row, column;
  bool loads_a, frees_a;  // if all of A's strip fits its ring, only a walk's first and last tile do
};

template <class Visit>
DEVICE void for_each_tile(const Params& params, Visit visit) {
  const Walks walks = params.walks;
  const bool streams_a = params.problem.blocks > kStagesOfA;
  for (int walk = blockIdx.x; walk < walks.count(); walk += gridDim.x) {
    const int row = walks.first_row(walk);
    for (int tile = walks.first_tile(walk); tile < walks.tiles_across; tile += walks.stride) {
      visit(Step{row, tile * kBlock, streams_a || tile < walks.stride,
                 streams_a || tile + walks.stride >= walks.tiles_across});
    }
  }
}

DEVICE void fetch_scales(const Problem& problem, int column, int block, float (&scales)[kBlock]) {
  if (problem.has_column_scales) {
    for (int j = ptx::lane(); j < kBlock; j += 32) {
      const float* source = problem.b.scale(lesser(column + j, problem.b.rows - 1), block);
      ptx::copy_word_async(ptx::shared_address(scales + j), source, sizeof(float));
    }
  } else if (ptx::lane() == 0) {
    ptx::copy_word_async(ptx::shared_address(scales), problem.b.scale(column / kBlock, block), sizeof(float));
  }
}

DEVICE void produce(const Params& params, Storage& storage) {
  uint32_t a_turn = 0, b_turn = 0;
  for_each_tile(params, [&](Step step) {
    NO_UNROLL
    for (int block = 0; block < params.problem.blocks; ++block, ++b_turn) {
      const int stage = storage.b_ring.stage(b_turn);
      ptx::Mbarrier& landed = storage.b_ring.full(b_turn);
      storage.b_ring.wait_empty(b_turn);
      if (ptx::elect_one()) {
        landed.arrive_expecting(sizeof storage.b[0]);
        ptx::tma_load(ptx::shared_address(storage.b[stage]), params.b, {block * kBlock, step.column}, landed,
                      ptx::Eviction::normal);
      }
      fetch_scales(params.problem, step.column, block, storage.b_scales[stage]);
      landed.arrive_after_copies();

      if (!step.loads_a) continue;
      storage.a_ring.wait_empty(a_turn);
      if (ptx::elect_one()) {
        storage.a_ring.full(a_turn).arrive_expecting(sizeof storage.a[0]);
        ptx::tma_load(ptx::shared_address(storage.a[storage.a_ring.stage(a_turn)]), params.a,
                      {block * kBlock, step.row}, storage.a_ring.full(a_turn), ptx::Eviction::normal);
      }
      ++a_turn;
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

// Each warp stores its own rows, so warps never wait for one another.
DEVICE void store(const Params& params, const Accumulator<kBlock>& sum, Staging& staging, int row,
                  int column) {
  const int lane = ptx::lane();
  const uint32_t base = ptx::shared_address(&staging), from = Staging::offset(lane % 16, lane / 16);
  if (lane == 0) ptx::wait_for_store_sources();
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

DEVICE void multiply(float (&product)[kBlock / 2], const void* a_rows, const void* b_rows) {
  using Operand = warpgroup::Operand<SwizzledTile<kBlock, kBlock / 2>>;
  const Operand a(ptx::shared_address(a_rows)), b(ptx::shared_address(b_rows));
  warpgroup::mma_ABt<Dtype::fp8>(product, a, b);
}

DEVICE void consume(const Params& params, Storage& storage, int warp) {
  const Problem& problem = params.problem;
  uint32_t first_a_turn = 0, b_turn = 0;
  float product[kBlock / 2];
  for_each_tile(params, [&](Step step) {
    const int row = step.row + warp * kWarpRows;
    Accumulator<kBlock> sum;
    const auto add_block = [&](int block) {
      const uint32_t a_turn = first_a_turn + block, stage = storage.b_ring.stage(b_turn);
      if (step.loads_a) storage.a_ring.wait_full(a_turn);
      storage.b_ring.wait_full(b_turn);
      multiply(product, storage.a[storage.a_ring.stage(a_turn)] + warp / 4 * kConsumerRows * kBlock,
               storage.b[stage]);
      const float2 rows = row_scales(problem.a, row, block);
      const float* scales = storage.b_scales[stage];
      const float tile_scale = scales[0];
      warpgroup::mma_wait(product);
      if (problem.has_column_scales) {
        sum.add_by_column(product, rows, [&](int j) { return scales[j]; });
      } else {
        sum.add(product, rows, tile_scale);
      }
      __syncwarp();
      if (ptx::lane() == 0) {
        storage.b_ring.release(b_turn);
        if (step.frees_a) storage.a_ring.release(a_turn);
      }
      ++b_turn;
    };
    add_block(0);  // apart, so that the sum is never filled with zeros
    NO_UNROLL
    for (int block = 1; block < problem.blocks; ++block) add_block(block);
    if (step.frees_a) first_a_turn += problem.blocks;
    if (params.stores_by_tma) {
      store(params, sum, storage.staging[warp], row, step.column);
    } else {
      sum.write(problem, row, step.column);
    }
  });
  ptx::wait_for_store_sources();
}

DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage>();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(params.a);
    ptx::prefetch_tensor_map(params.b);
    storage.a_ring.init(1, kConsumerWarps);
    storage.b_ring.init(1 + 32, kConsumerWarps);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<32>();
    if (warp == kConsumerWarps) produce(params, storage);
  } else {
    ptx::grow_registers<160>();
    consume(params, storage, warp);
  }
}

}  // namespace attngen::gapped_gemm::hopper
