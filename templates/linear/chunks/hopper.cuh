// The chunked form on Hopper. Only the state's step must wait for the chunk before, so the warpgroups that
// carry it do nothing else. Two others take turns to prepare the chunks, in a ring of stages.
#pragma once

#include "device/ptx/tma.cuh"
#include "linear/chunks/load_gates.cuh"
#include "linear/chunks/preparer.cuh"
#include "linear/chunks/state.cuh"

namespace attngen::linear::chunks::hopper {

constexpr int kPreparers = 2, kThreads = (kPreparers + 2) * kWarpgroupThreads;

constexpr int kAhead = 2 * kChunkTokens;  // of the tokens that are brought into L2

// The fourth warpgroup carries the second sheet, and the preparers then load for themselves. Where preparing
// takes longest, or there is one sheet, it loads for them.
template <class Config>
struct Roles {
  static constexpr int kCarriers = Config::kHasChannelGates ? 1 : Config::kSheets;
  static constexpr bool kLoadsApart = kCarriers == 1;
  static constexpr int kLoaderRegisters = 48, kCarrierRegisters = kLoadsApart ? 256 : 176;
  static constexpr int kPreparerRegisters = kLoadsApart ? 104 : 80;
};

template <class Config>
struct Storage {
  Stages<Config> stages;
  Span latest[2];  // of even and odd uses, from before their stages are free
  // The tiles' bytes, and each loading warp with its copies. Chunks may land out of order, so a barrier has
  // one preparer, which sees all its phases. A carrier waits only for the use after those that it has had.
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
    const int channel = span.first_row + sheet * kSheetRows;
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

// Loaders take turns, as each chunk's span follows from the one before.
template <class Config>
DEVICE const Span& take_span(const Params& params, Storage<Config>& storage, uint32_t use) {
  constexpr int kLoaders = Roles<Config>::kLoadsApart ? 1 : kPreparers;
  if (kLoaders > 1 && use > 0) ptx::named_barrier_sync(kFirstTurn + use % 2, 2 * kWarpgroupThreads);
  Span& span = storage.latest[use % 2];
  if (Seat().thread == 0) span = span_after<Config::kSheets>(params, storage.latest[(use + 1) % 2]);
  __syncwarp();
  ptx::named_barrier_sync(kFirstTurn + 2 + use % 2, kWarpgroupThreads);
  if (kLoaders > 1) ptx::named_barrier_arrive(kFirstTurn + (use + 1) % 2, 2 * kWarpgroupThreads);
  return span;
}

// False if the work has ended, which the stage's span then tells.
template <class Config>
DEVICE bool load_chunk(const Params& params, Storage<Config>& storage, uint32_t use) {
  const Span& span = take_span(params, storage, use);
  const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
  ptx::Mbarrier& landed = storage.landed.full(use);
  const GateLoader<Config> loader(params.problem, span, stage);
  const Gates& gates = params.problem.gates;
  const Reals& coming = stage.band() % 2 ? gates.beta : gates.gate;
  const int token = kAhead + stage.band() / 2 * kWarpLanes + stage.lane();
  if (coming.data && token < span.count + span.tokens_left)
    ptx::prefetch_to_l2(coming.address(span.request, span.row + token, span.head));

  storage.prepared.wait_empty(use);
  const bool exists = span.count;
  if (stage.band() == kBands - 1 && ptx::elect_one()) {
    stage.factors.span = span;
    exists ? start_copies(params, stage, span, landed) : landed.arrive();
  }
  __syncwarp();
  loader.fill(stage, span);
  if constexpr (Config::kHasChannelGates) landed.hold_for_copies();
  landed.arrive_as_warp();
  return exists;
}

template <class Config>
DEVICE void load(const Params& params, Storage<Config>& storage) {
  NO_UNROLL
  for (uint32_t use = 0, ends = 0; ends < kPreparers; ++use) ends += !load_chunk(params, storage, use);
  ptx::drain_copies();
}

template <class Config>
DEVICE void prepare(const Params& params, Storage<Config>& storage, int own) {
  NO_UNROLL
  for (uint32_t use = own;; use += kPreparers) {
    if constexpr (!Roles<Config>::kLoadsApart) load_chunk(params, storage, use);
    const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
    storage.landed.wait_full(use);
    if (!stage.factors.span.count) return;
    clear_tail(stage, stage.factors.span.count);
    Preparer<Config, Products<Config>>::prepare(params, stage);
    ptx::fence_async_proxy();
    storage.prepared.full(use).arrive_as_warp();
  }
}

template <class Config>
DEVICE void carry_state(const Params& params, Storage<Config>& storage, int own) {
  constexpr int kCarried = Config::kSheets / Roles<Config>::kCarriers;
  NO_UNROLL
  for (uint32_t use = 0;;) {
    // The state is fetched while its first chunk is prepared.
    storage.landed.wait_full(use);
    const Span& first = storage.stages.factors[storage.prepared.stage(use)].span;
    if (!ptx::uniform(first.count)) return;
    const auto for_each_chunk = [&](auto visit) {
      NO_UNROLL
      for (bool has_more = true; has_more; ++use) {
        const Stage<Config> stage = storage.stages.at(storage.prepared.stage(use), Seat(use));
        storage.prepared.wait_full(use);
        visit(stage);
        has_more = ptx::uniform(stage.factors.span.tokens_left);
        storage.prepared.empty(use).arrive_as_warp();
      }
    };
    if (own < ptx::uniform(first.sheets)) {
      State<Config, Products<Config>, kCarried> state(params, storage.stages, first, own);
      for_each_chunk([&](const Stage<Config>& stage) { state.advance(stage); });
    } else {
      for_each_chunk([](const Stage<Config>&) {});
    }
  }
}

template <class Config>
DEVICE void run(const Params& params) {
  using Roles = Roles<Config>;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) {
    storage.landed.init(1 + kBands, 1);
    storage.prepared.init(kBands, Roles::kCarriers * kBands);
    storage.latest[1].tokens_left = 0;
    ptx::fence_barrier_init();
  }
  __syncthreads();

  const int warpgroup = ptx::uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup < kPreparers) {
    ptx::shrink_registers<Roles::kPreparerRegisters>();
    prepare(params, storage, warpgroup);
  } else if (Roles::kLoadsApart && warpgroup == kPreparers) {
    ptx::shrink_registers<Roles::kLoaderRegisters>();
    load(params, storage);
  } else {
    ptx::grow_registers<Roles::kCarrierRegisters>();
    carry_state(params, storage, Roles::kLoadsApart ? 0 : warpgroup - kPreparers);
  }
}

}  // namespace attngen::linear::chunks::hopper
