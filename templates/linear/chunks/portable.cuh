// The chunked form on mma.sync. One warpgroup loads a chunk, prepares it and steps the state; where shared
// memory allows, a second block fills its waits.
#pragma once

#include "linear/chunks/channel_gates.cuh"
#include "linear/chunks/head_gates.cuh"
#include "linear/chunks/load_gates.cuh"
#include "linear/chunks/state.cuh"

namespace attngen::linear::chunks::portable {

template <class Config>
struct Products {
  template <int kSize, int kSlices>
  DEVICE static void ABt(float (&d)[kSize], const PackedBlock (&a)[kSlices], uint32_t b, bool accumulate) {
    const uint32_t start = warp::Operand<Panel>{b}.across_first();
    multiply(d, a, accumulate, [&](PackedBlock& operand, int slice, int block) {
      ptx::load_matrices(operand, Panel::advance(start, block * kBandRows, 2 * slice));
    });
  }
  template <int kSize>
  DEVICE static void AB(float (&d)[kSize], const PackedBlock (&a)[kBands], uint32_t b, bool accumulate) {
    const uint32_t start = warp::Operand<Panel>{b}.down_first();
    multiply(d, a, accumulate, [&](PackedBlock& operand, int slice, int block) {
      ptx::load_matrices_transposed(operand, Panel::advance(start, slice * kSliceChannels, 2 * block));
    });
  }
  DEVICE static void tokens_by_keys(float (&d)[kChunkTokens / 2], const Stage<Config>& stage, int tile) {
    using Operand = warp::Operand<typename Stage<Config>::Keys>;
    clear(d);
    warp::mma_ABt<Config::kDtype, 1>([&](int) { return d; },
                                     Operand{stage.address(tile), stage.band() * kBandRows},
                                     Operand{stage.address(stage.kK)});
  }
  template <int kPending = 0, class D>
  DEVICE static void wait(D&) {}

 private:
  template <int kSize, int kSlices, class Load>
  DEVICE static void multiply(float (&d)[kSize], const PackedBlock (&a)[kSlices], bool accumulate,
                              Load load) {
    if (!accumulate) clear(d);
    UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      UNROLL
      for (int block = 0; block < kSize / 8; ++block) {
        PackedBlock operand;
        load(operand, slice, block);
        warp::mma_16x16<Config::kDtype>(d + 8 * block, a[slice], operand);
      }
    }
  }
};

// With zeros past the chunk's tokens and the tensor's channels.
template <int kChannels>
DEVICE void start_copy(uint32_t tile, const Rows& rows, const Span& span, int head, int channels) {
  constexpr int kRowChunks = kChannels / kChunkChannels;
  const int chunk = threadIdx.x % kRowChunks, channel = chunk * kChunkChannels;
  NO_UNROLL
  for (int row = threadIdx.x / kRowChunks; row < kChunkTokens; row += kWarpgroupThreads / kRowChunks) {
    const bool exists = row < span.count && channel < channels;
    const char* source = exists ? rows.at(span.request, span.row + row, head) + 2 * channel : rows.data;
    ptx::copy_async(tile + Square::offset(row, chunk), source, exists);
  }
}

template <class Config>
DEVICE void load_and_prepare(const Params& params, const Stage<Config>& stage) {
  const Problem& problem = params.problem;
  const Span& span = stage.factors.span;
  const int key_head = problem.group.quotient(span.head);
  start_copy<Config::kKeyDim>(stage.address(stage.kQ), problem.q, span, key_head, problem.key_dim);
  start_copy<Config::kKeyDim>(stage.address(stage.kK), problem.k, span, key_head, problem.key_dim);
  if constexpr (Config::kHasChannelGates) {
    ChannelGateLoader<Config>(problem, span, stage).fill(stage, span);
  } else {
    HeadGateLoader<Config> loader(problem);
    loader.fetch(span, /*is_first=*/true, stage);
    loader.fill(stage, span, [] {});
  }
  ptx::drain_copies();
  stage.sync();
  if constexpr (Config::kHasChannelGates) {
    ChannelGatePreparer<Config>::prepare(params, stage);
  } else {
    using Preparer = HeadGatePreparer<Config, Products<Config>>;
    if (levels_keys<Config>(problem)) level_keys(stage), stage.sync();
    if constexpr (Config::kSubtracts) {
      Preparer::start_inverse(params, stage, stage.kT, [] {});
      stage.sync();
      finish_inverse(stage.unhoisted(span.row), stage.kT);
    }
    Preparer::score(params, stage.unhoisted(span.count), /*needs_p=*/true);
  }
  stage.sync();
}

template <class Config>
struct Kernel {
  using Storage = Stages<Config>;
  static constexpr int kThreads = kWarpgroupThreads;

  DEVICE static void run(const Params& params) {
    auto& stages = ptx::shared_storage<Storage>();
    Span& span = stages.factors[0].span;
    const auto replace_span = [&](auto following) {
      __syncthreads();
      if (threadIdx.x == 0) span = following().next(params.problem.batch);
      __syncthreads();
    };
    NO_UNROLL
    for (bool is_first = true;; is_first = false) {
      replace_span([&] { return draw_work<Config::kSheets>(params, is_first); });
      if (!span.count) return;
      State<Config, Products<Config>, ValueTile, Config::kSheets> state(params,
                                                                        stages.at(0, Seat(span.count)), 0);
      const auto await = [&] {
        const Stage<Config> stage = stages.at(0, Seat(span.count));
        load_and_prepare(params, stage);
        return stage;
      };
      state.run(await, [&] { replace_span([&] { return span; }); });
    }
  }
};

}  // namespace attngen::linear::chunks::portable
