// Deep products on Hopper, where both operands stream from L2. Two blocks of a cluster take a square of D,
// one above the other. Each loads its own 128 rows of A, and one half of B for both.
//
// A block is a producer warp and two consumer warpgroups of 64 rows. While one scales a product, the other
// has the tensor cores.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/multicast.cuh"
#include "indexer/gapped_gemm/hopper_tiles.cuh"

namespace attngen::gapped_gemm::hopper::paired {

constexpr int kStages = 4;  // each holds one k-block
constexpr int kConsumerWarps = kConsumers * 4;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;  // of the 3 * 168 that the block starts with
constexpr bool kHoldsA = true;  // in registers, so that the halves of B share one read of it

struct Storage {
  alignas(1024) Fp8Tile a[kStages];
  Fp8Tile b[kStages][kBlocks];
  Staging staging[kConsumerWarps];
  float a_scales[kStages][kBlock], b_scales[kStages][kBlocks];
  // Full: the bytes of both producers' copies, and each own producer lane's scales.
  // Empty: each consumer warp of both blocks.
  ptx::Pipeline<kStages> pipeline;
};

// Gives this block's first row and column of each of the pair's squares.
template <class Visit>
DEVICE void for_each_square(const Params& params, Visit visit) {
  NO_UNROLL
  for (int index = blockIdx.x / kBlocks; index < params.squares.count(); index += gridDim.x / kBlocks) {
    const Squares::Corner corner = params.squares.at(index);
    visit(corner.row + ptx::block_rank() * kBlock, corner.column);
  }
}

DEVICE void fetch_scales(const Problem& problem, int row, int column, int k_block, Storage& storage,
                         int stage) {
  const auto fetch = [](float& scale, const float* source) {
    ptx::copy_word_async(ptx::shared_address(&scale), source, sizeof(float));
  };
  const int lane = ptx::lane();
  UNROLL
  for (int i = 0; i < kBlock; i += 32)
    fetch(storage.a_scales[stage][i + lane],
          problem.a.scale(lesser(row + i + lane, problem.a.rows - 1), k_block));
  if (lane < kBlocks) {
    const int own_column = lesser(column + lane * kBlock, problem.b.rows - 1);
    fetch(storage.b_scales[stage][lane], problem.b.scale(own_column / kBlock, k_block));
  }
}

DEVICE void produce(const Params& params, Storage& storage) {
  const int rank = ptx::block_rank();
  uint32_t use = 0;
  for_each_square(params, [&](int row, int column) {
    NO_UNROLL
    for (int k_block = 0; k_block < params.problem.blocks; ++k_block, ++use) {
      const int stage = storage.pipeline.stage(use);
      ptx::Mbarrier& landed = storage.pipeline.full(use);
      storage.pipeline.wait_empty(use);
      if (ptx::elect_one()) {
        landed.arrive_expecting(sizeof storage.a[0] + sizeof storage.b[0]);
        ptx::tma_multicast(ptx::shared_address(&storage.b[stage][rank]), params.b,
                           {k_block * kBlock, column + rank * kBlock}, landed, (1 << kBlocks) - 1);
        ptx::tma_load(ptx::shared_address(&storage.a[stage]), params.a, {k_block * kBlock, row}, landed,
                      ptx::Eviction::normal);
      }
      fetch_scales(params.problem, row, column, k_block, storage, stage);
      landed.arrive_after_copies();
    }
  });
  ptx::drain_copies();
}

DEVICE void consume(const Params& params, Storage& storage, int warp) {
  const int blocks = params.problem.blocks, lane = ptx::lane(), band = warp * kBandRows;
  uint32_t use = 0;
  float product[kBlock / 2];
  for_each_square(params, [&](int row, int column) {
    Accumulator<kBlock> sums[kBlocks];
    uint32_t a_tile, a[Fp8Rows::kSlices][4];
    float2 a_scales;
    const auto open_stage = [&] {
      const int stage = storage.pipeline.stage(use);
      storage.pipeline.wait_full(use);
      a_tile = ptx::shared_address(&storage.a[stage]);
      if constexpr (kHoldsA) {
        UNROLL
        for (int slice = 0; slice < Fp8Rows::kSlices; ++slice)
          ptx::load_matrices(a[slice], a_tile + Fp8Tile::offset(band + lane % 16, 2 * slice + lane / 16));
      }
      const float* scales = &storage.a_scales[stage][band + lane / 4];
      a_scales = {scales[0], scales[8]};
    };
    const auto step = [&](bool is_last) {
      const int stage = storage.pipeline.stage(use);
      const float2 rows = a_scales;
      UNROLL
      for (int half = 0; half < kBlocks; ++half) {
        // product = A Bᵀ
        const Fp8Rows b(ptx::shared_address(&storage.b[stage][half]));
        if constexpr (kHoldsA) {
          warpgroup::mma_ABt<Dtype::fp8>(product, a, b);
        } else {
          warpgroup::mma_ABt<Dtype::fp8>(product, Fp8Rows(a_tile + warp / 4 * kConsumerRows * kBlock), b);
        }
        const float b_scale = storage.b_scales[stage][half];
        warpgroup::mma_wait(product);
        if (half == kBlocks - 1) {
          __syncwarp();
          if (lane < kBlocks) ptx::arrive_in_block(storage.pipeline.empty(use), lane);
          ++use;
          if (!is_last) open_stage();  // now, so that the sum hides its reads
        }
        // D += a_scale * b_scale * product
        sums[half].add(product, rows, b_scale);
        // The first half leaves the staging tile while the second is multiplied.
        if (is_last) store(params, sums[half], storage.staging[warp], row + band, column + half * kBlock);
      }
    };
    open_stage();
    NO_UNROLL
    for (int k_block = 1; k_block < blocks; ++k_block) step(false);
    step(true);
  });
  ptx::wait_for_store_sources();
}

DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage>();
  if (threadIdx.x == 0) {
    ptx::prefetch_tensor_map(params.a);
    ptx::prefetch_tensor_map(params.b);
    storage.pipeline.init(1 + 32, kBlocks * kConsumerWarps);
    ptx::fence_barrier_init();
  }
  ptx::cluster_sync();
  ptx::wait_for_previous_kernel();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == kConsumerWarps) produce(params, storage);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    consume(params, storage, warp);
  }
  ptx::cluster_sync();  // the other block's consumers still arrive at this one's barriers
}

}  // namespace attngen::gapped_gemm::hopper::paired
