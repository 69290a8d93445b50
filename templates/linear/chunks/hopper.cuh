// The chunked form on Hopper. Only the state's step must wait for the chunk before, so one warpgroup does
// nothing else. One more loads the chunks into a ring of stages, and two take turns to prepare them.
#pragma once

#include "device/ptx/tma.cuh"
#include "linear/chunks/load_gates.cuh"
#include "linear/chunks/preparer.cuh"
#include "linear/chunks/state.cuh"

namespace attngen::linear::chunks::hopper {

constexpr int kPreparers = 2, kThreads = (kPreparers + 2) * kWarpgroupThreads;

constexpr int kAhead = 2 * kChunkTokens;  // of the tokens that are brought into L2

template <class Config>
struct Storage {
  Stages<Config> stages;
  // The tiles' bytes, and each loading warp with its copies. Chunks may land out of order, so a barrier has
  // one preparer, which sees all its phases.
  ptx::Pipeline<kPreparers * Config::kStages> landed;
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
  const int key_head = params.problem.group.quotient(span.head);
  const int outer = params.problem.batch.offsets.data ? 0 : span.request;
  const auto copy = [&](const TensorMap& map, int tile, int channel, int head) {
    ptx::tma_load(stage.address(tile), map, {channel, head, span.row, outer}, landed, ptx::Eviction::normal);
    if (span.count + span.tokens_left > kAhead)
      ptx::tma_prefetch_to_l2(map, {channel, head, span.row + kAhead, outer});
  };
  landed.arrive_expecting(stage.kP);
  UNROLL
  for (int slab = 0; slab < Config::kKeyDim / kSlabChannels; ++slab) {
    copy(params.k, stage.kK + slab * Square::kBytes, slab * kSlabChannels, key_head);
    copy(params.q, stage.kQ + slab * Square::kBytes, slab * kSlabChannels, key_head);
  }
  UNROLL
  for (int sheet = 0; sheet < Config::kSheets; ++sheet) {  // the state loads V for itself
    const int channel = span.first_channel + sheet * kSheetRows;
    if (channel < params.problem.value_dim)
      ptx::tma_prefetch_to_l2(params.v, {channel, span.head, span.row, outer});
  }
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
DEVICE void load(const Params& params, Storage<Config>& storage) {
  const Gates& gates = params.problem.gates;
  uint32_t use = 0;
  for_each_work<Config::kSheets>(params, [&](const Work& work) {
    for_each_chunk(params, work, [&](const Span& span) {
      const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
      ptx::Mbarrier& landed = storage.landed.full(use);
      const GateLoader<Config> loader(params.problem, span, stage);
      const Reals& coming = stage.band() % 2 ? gates.beta : gates.gate;
      const int token = kAhead + stage.band() / 2 * kWarpLanes + stage.lane();
      if (coming.data && token < span.count + span.tokens_left)
        ptx::prefetch_to_l2(coming.address(span.request, span.row + token, span.head));

      storage.prepared.wait_empty(use++);
      if (stage.band() == kBands - 1 && ptx::elect_one()) {
        stage.factors.span = span;
        start_copies(params, stage, span, landed);
      }
      __syncwarp();
      loader.fill(stage, span);
      if constexpr (Config::kHasChannelGates) landed.hold_for_copies();
      landed.arrive_as_warp();
    });
  });
  // A span without tokens ends a preparer.
  for (const uint32_t end = use + kPreparers; use < end; ++use) {
    const int index = storage.prepared.stage(use);
    storage.prepared.wait_empty(use);
    if (Seat().thread == 0) storage.stages.factors[index].span.count = 0, storage.landed.full(use).arrive();
    storage.landed.full(use).arrive_as_warp();
  }
  ptx::drain_copies();
}

template <class Config>
DEVICE void prepare(const Params& params, Storage<Config>& storage, int own) {
  NO_UNROLL
  for (uint32_t use = own;; use += kPreparers) {
    const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
    storage.landed.wait_full(use);
    if (!stage.factors.span.count) return;
    clear_tail(stage, stage.factors.span.count);
    Preparer<Config, Products<Config>>::prepare(params.problem, stage);
    ptx::fence_async_proxy();
    storage.prepared.full(use).arrive_as_warp();
  }
}

template <class Config>
DEVICE void carry_state(const Params& params, Storage<Config>& storage) {
  uint32_t use = 0;
  for_each_work<Config::kSheets>(params, [&](const Work& work) {
    State<Config, Products<Config>> state(params, work, storage.stages);
    NO_UNROLL
    for (bool has_more = true; has_more; ++use) {
      const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
      storage.prepared.wait_full(use);
      state.start_loading_values(stage.factors.span, stage);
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
  constexpr int kLoaderRegisters = 56, kStateRegisters = 248;
  constexpr int kPreparerRegisters = (4 * 128 - kLoaderRegisters - kStateRegisters) / kPreparers;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    storage.landed.init(1 + kBands, 1);
    storage.prepared.init(kBands, kBands);
    ptx::fence_barrier_init();
  }
  __syncthreads();

  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kPreparers) {
    ptx::shrink_registers<kPreparerRegisters>();
    prepare(params, storage, warpgroup);
  } else if (warpgroup == kPreparers) {
    ptx::shrink_registers<kLoaderRegisters>();
    load(params, storage);
  } else {
    ptx::grow_registers<kStateRegisters>();
    carry_state(params, storage);
  }
}

}  // namespace attngen::linear::chunks::hopper
