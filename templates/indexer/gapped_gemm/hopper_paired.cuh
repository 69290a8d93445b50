// Deep products on Hopper, where both operands stream from L2. Two blocks of a cluster take a square of D,
// one above the other. Each loads its own 128 rows of A, and one half of B for both.
//
// A block is two producer warps, for tiles and for scales, and two consumer warpgroups of 64 rows. While one
// scales a product, the other has the tensor cores. That leaves it little time for more, so it stores and
// waits for data while its own product runs.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/multicast.cuh"
#include "indexer/gapped_gemm/hopper_tiles.cuh"

namespace attngen::gapped_gemm::hopper::paired {

constexpr int kRuns = 2;  // of scales, in shared memory
constexpr int kConsumerWarps = kConsumers * 4;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;  // of the 3 * 168 that the block starts with

struct alignas(8) Scales {
  float a[kBlock], b[kBlocks], padding[2];  // which spreads a run over the banks
};

template <class Config>
struct Storage {
  alignas(1024) Fp8Tile a[Config::kPairStages];
  Fp8Tile b[Config::kPairStages][kBlocks];
  Staging staging[kConsumerWarps][kBlocks];
  Scales scales[kRuns][Config::kRunBlocks];
  // Full: the bytes of both blocks' copies. Empty: each consumer warp of both blocks.
  ptx::Pipeline<Config::kPairStages> tiles;
  // Full: each lane of the producer. Empty: each consumer warp.
  ptx::Pipeline<kRuns> runs;
};

// Gives this block's first row and column of each of the pair's squares.
template <class Config, class Visit>
DEVICE void for_each_square(const Params& params, Visit visit) {
  NO_UNROLL
  for (int index = blockIdx.x / kBlocks; index < params.squares.count(); index += gridDim.x / kBlocks) {
    const Squares::Corner corner = params.squares.at<Config::kStrips>(index);
    visit(corner.row + ptx::block_rank() * kBlock, corner.column);
  }
}

template <class Config>
DEVICE void produce_tiles(const Params& params, Storage<Config>& storage) {
  const int rank = ptx::block_rank();
  uint32_t use = 0;
  for_each_square<Config>(params, [&](int row, int column) {
    NO_UNROLL
    for (int k_block = 0; k_block < params.problem.blocks; ++k_block, ++use) {
      const int stage = storage.tiles.stage(use);
      ptx::Mbarrier& landed = storage.tiles.full(use);
      storage.tiles.wait_empty(use);
      if (!ptx::elect_one()) continue;
      landed.arrive_expecting(sizeof storage.a[0] + sizeof storage.b[0]);
      ptx::tma_multicast(ptx::shared_address(&storage.b[stage][rank]), params.b,
                         {k_block * kBlock, column + rank * kBlock}, landed, (1 << kBlocks) - 1);
      ptx::tma_load(ptx::shared_address(&storage.a[stage]), params.a, {k_block * kBlock, row}, landed,
                    ptx::Eviction::normal);
    }
  });
}

// Each lane keeps to one k-block of a run.
template <class Config>
DEVICE void produce_scales(const Params& params, Storage<Config>& storage) {
  const Problem& problem = params.problem;
  const auto fetch = [](float& scale, const float* source) {
    ptx::copy_word_async(ptx::shared_address(&scale), source, sizeof(float));
  };
  const int place = ptx::lane() % Config::kRunBlocks, first = ptx::lane() / Config::kRunBlocks;
  uint32_t run = 0;
  for_each_square<Config>(params, [&](int row, int column) {
    NO_UNROLL
    for (int first_block = 0; first_block < problem.blocks; first_block += Config::kRunBlocks, ++run) {
      const int k_block = lesser(first_block + place, problem.blocks - 1);
      Scales& scales = storage.scales[storage.runs.stage(run)][place];
      storage.runs.wait_empty(run);
#pragma unroll 2
      for (int i = first; i < kBlock; i += 32 / Config::kRunBlocks)
        fetch(scales.a[i], problem.a.scale(lesser(row + i, problem.a.rows - 1), k_block));
      if (first < kBlocks)
        fetch(scales.b[first],
              problem.b.scale(lesser(column + first * kBlock, problem.b.rows - 1) / kBlock, k_block));
      storage.runs.full(run).arrive_after_copies();
    }
  });
  ptx::drain_copies();
}

template <class Config>
DEVICE void consume(const Params& params, Storage<Config>& storage, int warp) {
  const int blocks = params.problem.blocks, lane = ptx::lane(), band = warp * kBandRows;
  Accumulator<kBlock> sums[kBlocks];
  float product[kBlock / 2];
  uint32_t use = 0, run = 0;
  Squares::Corner finished{};
  // The first half's store waits for both of the square before.
  const auto store_half = [&](int half) {
    store(params, sums[half], storage.staging[warp][half], finished.row + band,
          finished.column + half * kBlock,
          /*is_free=*/half > 0);
  };

  const auto step = [&](uint32_t k_block, bool is_first, bool is_last) {
    const int stage = storage.tiles.stage(use);
    if (is_first) {
      storage.runs.wait_full(run);
      storage.tiles.wait_full(use);
    }
    const Scales& scales = storage.scales[storage.runs.stage(run)][k_block % Config::kRunBlocks];
    const float2 rows = {scales.a[band + lane / 4], scales.a[band + lane / 4 + 8]};
    const float halves[] = {scales.b[0], scales.b[1]};
    const Fp8Rows a(ptx::shared_address(&storage.a[stage]) + warp / 4 * kConsumerRows * kBlock);
    UNROLL
    for (int half = 0; half < kBlocks; ++half) {
      // product = A Bᵀ
      warpgroup::mma_ABt<Dtype::fp8>(product, a, Fp8Rows(ptx::shared_address(&storage.b[stage][half])));
      if (half == 0) {
        if (is_first && use > 0) store_half(1);
        if (is_first) sums[0] = sums[1] = {};
      } else {
        if (is_last || (k_block + 1) % Config::kRunBlocks == 0) {
          storage.runs.empty(run++).arrive_as_warp();
          if (!is_last) storage.runs.wait_full(run);
        }
        if (is_last) store_half(0);
        if (!is_last) storage.tiles.wait_full(use + 1);
      }
      warpgroup::mma_wait(product);
      if (half > 0 && lane < kBlocks) ptx::arrive_in_block(storage.tiles.empty(use), lane);
      // D += a_scale * b_scale * product
      sums[half].add(product, rows, halves[half]);
      ptx::pin(sums[half].values);
    }
    ++use;
  };

  for_each_square<Config>(params, [&](int row, int column) {
    step(0, /*is_first=*/true, /*is_last=*/false);
    finished = {row, column};
#pragma unroll Config::kPairStages
    for (int k_block = 1; k_block < blocks - 1; ++k_block) step(k_block, false, false);
    step(blocks - 1, false, true);
  });
  store_half(1);
  ptx::wait_for_store_sources();
}

template <class Config>
DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(params.a);
    ptx::prefetch_tensor_map(params.b);
    storage.tiles.init(1, kBlocks * kConsumerWarps);
    storage.runs.init(32, kConsumerWarps);
    ptx::fence_barrier_init();
  }
  ptx::cluster_sync();
  ptx::wait_for_previous_kernel();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kConsumerWarps) produce_tiles(params, storage);
    if (warp == kConsumerWarps + 1) produce_scales(params, storage);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(params, storage, warp);
  }
  ptx::cluster_sync();  // the other block's consumers still arrive at this one's barriers
}

}  // namespace attngen::gapped_gemm::hopper::paired
