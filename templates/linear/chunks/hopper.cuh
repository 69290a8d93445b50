// The chunked form on Hopper. Only the state's step must wait for the chunk before, so one warpgroup does
// nothing else. Two others take turns to load a chunk into a stage and prepare it.
#pragma once

#include "device/ptx/tma.cuh"
#include "linear/chunks/preparer.cuh"
#include "linear/chunks/state.cuh"

namespace attngen::linear::chunks::hopper {

constexpr int kPreparers = 2, kThreads = (1 + kPreparers) * kWarpgroupThreads;

template <class Config>
struct Storage {
  Stages<Config> stages;
  ptx::Mbarrier landed[Config::kStages];    // the tiles' bytes
  ptx::Pipeline<Config::kStages> prepared;  // full and empty: one lane of each warp of a warpgroup
};

// They only start, as in device/products.cuh. An accumulator that is not cleared would count as holding the
// last chunk's values, and keep its registers all along.
template <class Config>
struct Products {
  template <int kSize, int kSlices>
  DEVICE static void ABt(float (&d)[kSize], const PackedBlock (&a)[kSlices], uint32_t b, bool accumulate) {
    using Tile = SwizzledTile<2 * kSize, kSlices * kSliceChannels>;
    if (!accumulate) clear(d);
    warpgroup::mma_ABt<Config::kDtype>(d, a, warpgroup::Operand<Tile>(b), accumulate);
  }
  template <int kSize>
  DEVICE static void AB(float (&d)[kSize], const PackedBlock (&a)[kBands], uint32_t b, bool accumulate) {
    using Tile = SwizzledTile<kChunkTokens, 2 * kSize>;
    if (!accumulate) clear(d);
    warpgroup::mma_AB<Config::kDtype>(d, a, warpgroup::Operand<Tile, Inner::rows>(b), accumulate);
  }
  DEVICE static void tokens_by_keys(float (&d)[kChunkTokens / 2], const Stage<Config>& stage, int tile) {
    using Operand = warpgroup::Operand<typename Stage<Config>::Keys>;
    clear(d);
    warpgroup::mma_ABt<Config::kDtype>(d, Operand(stage.address(tile)), Operand(stage.address(stage.kK)));
  }
  template <int kPending = 0, class D>
  DEVICE static void wait(D& d) {
    warpgroup::mma_wait<kPending>(d);
  }
  DEVICE static void publish_tiles() { ptx::fence_async_proxy(); }
};

template <class Config>
DEVICE void start_copies(const Params& params, const Stage<Config>& stage, const Span& span,
                         ptx::Mbarrier& landed) {
  constexpr int kAhead = kPreparers * kChunkTokens;  // to this warpgroup's next chunk
  const int key_head = params.problem.group.quotient(span.head);
  const int outer = params.problem.batch.offsets.data ? 0 : span.request;
  const auto copy = [&](const TensorMap& map, int tile, int channel, int head) {
    ptx::tma_load(stage.address(tile), map, {channel, head, span.row, outer}, landed, ptx::Eviction::normal);
    if (span.count + span.tokens_left > kAhead)
      ptx::tma_prefetch_to_l2(map, {channel, head, span.row + kAhead, outer});
  };
  stage.factors.span = span;
  landed.arrive_expecting(stage.kP);
  UNROLL
  for (int slab = 0; slab < Config::kKeyDim / kSlabChannels; ++slab) {
    copy(params.k, stage.kK + slab * Square::kBytes, slab * kSlabChannels, key_head);
    copy(params.q, stage.kQ + slab * Square::kBytes, slab * kSlabChannels, key_head);
  }
  copy(params.v, stage.kV, span.first_channel, span.head);
}

// The band's rows past the chunk's end are another request's, whose NaN would survive a factor of 0.
template <class Config>
DEVICE void clear_tail(const Stage<Config>& stage, int count) {
  NO_UNROLL
  for (int row = greater(count, stage.band() * kBandRows); row < (stage.band() + 1) * kBandRows; ++row) {
    NO_UNROLL
    for (int chunk = stage.lane(); chunk < stage.kP / Square::kBytes * 8; chunk += kWarpLanes)
      stage.at(0, row, chunk) = {};
  }
  __syncwarp();
}

template <class Config>
DEVICE void prepare(const Params& params, Storage<Config>& storage, int own) {
  uint32_t use = 0;
  for_each_work(params, [&](const Work& work) {
    for_each_chunk(params, work, [&](const Span& span) {
      if (use % kPreparers == own) {
        const int index = storage.prepared.stage(use);
        const Stage<Config> stage = storage.stages.at(index, Seat(span.count));
        const Preparer<Config, Products<Config>> preparer(params.problem, span, stage);
        storage.prepared.wait_empty(use);
        if (stage.thread == kWarpgroupThreads - 1) start_copies(params, stage, span, storage.landed[index]);
        __syncwarp();
        preparer.begin(stage, span);
        storage.landed[index].wait(storage.prepared.phase(use));
        clear_tail(stage, span.count);
        preparer.finish(stage, span);
        ptx::fence_async_proxy();
        storage.prepared.full(use).arrive_as_warp();
      }
      ++use;
    });
  });
}

template <class Config>
DEVICE void carry_state(const Params& params, Storage<Config>& storage) {
  uint32_t use = 0;
  for_each_work(params, [&](const Work& work) {
    State<Config, Products<Config>> state(params, work);
    NO_UNROLL
    for (bool has_more = true; has_more; ++use) {
      const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
      storage.prepared.wait_full(use);
      state.advance(stage);
      const Span span = stage.factors.span;
      storage.prepared.empty(use).arrive_as_warp();
      state.store_if_due(span);
      has_more = span.tokens_left;
    }
  });
}

template <class Config>
DEVICE void run(const Params& params) {
  constexpr int kStateRegisters = Config::kPanels == 1 ? 232 : 248;
  constexpr int kPreparerRegisters = (3 * 168 - kStateRegisters) / kPreparers;  // the block starts with 168
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    UNROLL
    for (ptx::Mbarrier& landed : storage.landed) landed.init(1);
    storage.prepared.init(kBands, kBands);
    ptx::fence_barrier_init();
  }
  __syncthreads();

  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kPreparers) {
    ptx::shrink_registers<kPreparerRegisters>();
    prepare(params, storage, warpgroup);
  } else {
    ptx::grow_registers<kStateRegisters>();
    carry_state(params, storage);
  }
}

}  // namespace attngen::linear::chunks::hopper
