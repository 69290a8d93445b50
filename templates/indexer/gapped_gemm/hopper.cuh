// The product on Hopper: persistent blocks of a producer warp and three consumer warpgroups of 64 rows. The
// three drift apart, so one's scaling and stores hide behind the others' wgmma.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "indexer/gapped_gemm/hopper_tiles.cuh"

namespace attngen::gapped_gemm::hopper {

constexpr int kStagesOfA = kHeldBlocks;
constexpr int kConsumerWarps = kConsumers * 4;
constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;  // of the 4 * 128 that the block starts with

template <class Config>
struct Storage {
  alignas(1024) unsigned char a[kStagesOfA][kTileRows * kBlock];
  unsigned char b[Config::kStagesOfB][kBlock * kBlock];
  Staging staging[kConsumerWarps];
  float b_scales[Config::kStagesOfB][kBlock];
  // Full: the copy's bytes, and for B each producer lane's scales. Empty: one lane of each consumer warp.
  ptx::Pipeline<kStagesOfA> a_pipeline;
  ptx::Pipeline<Config::kStagesOfB> b_pipeline;
};

struct Tile {
  int row, column;
  bool loads_a, frees_a;  // if all of A's strip fits its stages, only a walk's first and last tile do
};

template <class Visit>
DEVICE void for_each_tile(const Params& params, Visit visit) {
  const Walks walks = params.walks;
  const bool streams_a = params.problem.blocks > kStagesOfA;
  for (int walk = blockIdx.x; walk < walks.count(); walk += gridDim.x) {
    const int row = walks.first_row(walk);
    for (int index = walks.first_tile(walk); index < walks.tiles_across; index += walks.stride) {
      visit(Tile{row, index * kBlock, streams_a || index < walks.stride,
                 streams_a || index + walks.stride >= walks.tiles_across});
    }
  }
}

DEVICE void fetch_scales(const Problem& problem, int column, int k_block, float (&scales)[kBlock]) {
  if (problem.has_column_scales) {
    for (int j = ptx::lane(); j < kBlock; j += 32) {
      const float* source = problem.b.scale(lesser(column + j, problem.b.rows - 1), k_block);
      ptx::copy_word_async(ptx::shared_address(scales + j), source, sizeof(float));
    }
  } else if (ptx::lane() == 0) {
    ptx::copy_word_async(ptx::shared_address(scales), problem.b.scale(column / kBlock, k_block),
                         sizeof(float));
  }
}

template <class Config>
DEVICE void produce(const Params& params, Storage<Config>& storage) {
  uint32_t a_use = 0, b_use = 0;
  for_each_tile(params, [&](Tile tile) {
    NO_UNROLL
    for (int k_block = 0; k_block < params.problem.blocks; ++k_block, ++b_use) {
      const int stage = storage.b_pipeline.stage(b_use);
      ptx::Mbarrier& landed = storage.b_pipeline.full(b_use);
      storage.b_pipeline.wait_empty(b_use);
      if (ptx::elect_one()) {
        landed.arrive_expecting(sizeof storage.b[0]);
        ptx::tma_load(ptx::shared_address(storage.b[stage]), params.b, {k_block * kBlock, tile.column},
                      landed, ptx::Eviction::normal);
      }
      fetch_scales(params.problem, tile.column, k_block, storage.b_scales[stage]);
      landed.arrive_after_copies();

      if (!tile.loads_a) continue;
      storage.a_pipeline.wait_empty(a_use);
      if (ptx::elect_one()) {
        storage.a_pipeline.full(a_use).arrive_expecting(sizeof storage.a[0]);
        ptx::tma_load(ptx::shared_address(storage.a[storage.a_pipeline.stage(a_use)]), params.a,
                      {k_block * kBlock, tile.row}, storage.a_pipeline.full(a_use), ptx::Eviction::normal);
      }
      ++a_use;
    }
  });
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <class Config>
DEVICE void consume(const Params& params, Storage<Config>& storage, int warp) {
  const Problem& problem = params.problem;
  uint32_t first_a_use = 0, b_use = 0;
  float product[kBlock / 2];
  for_each_tile(params, [&](Tile tile) {
    const int row = tile.row + warp * kBandRows;
    Accumulator<kBlock> sum;
    const auto step = [&](int k_block) {
      const uint32_t a_use = first_a_use + k_block, stage = storage.b_pipeline.stage(b_use);
      if (tile.loads_a) storage.a_pipeline.wait_full(a_use);
      storage.b_pipeline.wait_full(b_use);
      // product = A Bᵀ
      const void* a_rows = storage.a[storage.a_pipeline.stage(a_use)] + warp / 4 * kConsumerRows * kBlock;
      const Fp8Rows a(ptx::shared_address(a_rows)), b(ptx::shared_address(storage.b[stage]));
      warpgroup::mma_ABt<Dtype::fp8>(product, a, b);
      const float2 rows = row_scales(problem.a, row, k_block);
      const float* scales = storage.b_scales[stage];
      const float tile_scale = scales[0];
      warpgroup::mma_wait(product);
      // D += a_scale * b_scale * product
      if (problem.has_column_scales) {
        sum.add_by_column(product, rows, [&](int j) { return scales[j]; });
      } else {
        sum.add(product, rows, tile_scale);
      }
      __syncwarp();
      if (ptx::lane() == 0) {
        storage.b_pipeline.release(b_use);
        if (tile.frees_a) storage.a_pipeline.release(a_use);
      }
      ++b_use;
    };
    step(0);  // apart, so that the sum is never filled with zeros
    NO_UNROLL
    for (int k_block = 1; k_block < problem.blocks; ++k_block) step(k_block);
    if (tile.frees_a) first_a_use += problem.blocks;
    store(params, sum, storage.staging[warp], row, tile.column);
  });
  ptx::wait_for_store_sources();
}

template <class Config>
DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(params.a);
    ptx::prefetch_tensor_map(params.b);
    storage.a_pipeline.init(1, kConsumerWarps);
    storage.b_pipeline.init(1 + 32, kConsumerWarps);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kConsumerWarps) produce(params, storage);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(params, storage, warp);
  }
}

}  // namespace attngen::gapped_gemm::hopper
