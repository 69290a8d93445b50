// The ring of stages through which chunks pass: they are loaded, then prepared, and then carry the state.
// Only the last must wait for the chunk before, so the warpgroups that hold the state do nothing else.
#pragma once

#include "device/ptx/tma.cuh"
#include "linear/chunks/hopper/products.cuh"
#include "linear/chunks/state.cuh"

namespace attngen::linear::chunks::hopper {

template <class Config>
struct Ring {
  Stages<Config> stages;
  Span latest[2];  // of even and odd uses, from before their stages are free
  // Full: the tiles' bytes, and each warp that brings gates. Chunks may land out of order, so of two
  // warpgroups that take turns each has barriers of its own, and sees all their phases. A carrier waits only
  // for the use after those that it has had.
  ptx::Pipeline<2 * Config::kStages> landed;
  ptx::Pipeline<Config::kStages> prepared;  // full: each warp that prepares; empty: each that carries

  DEVICE Stage<Config> at(uint32_t use) { return stages.at(prepared.stage(use), Seat(use)); }

  // The loading warpgroup calls this for one use after another.
  DEVICE const Span& take_span(const Params& params, uint32_t use) {
    Span& span = latest[use % 2];
    if (Seat().thread == kWarpLanes)  // which has no gates to wait for
      span = span_after<Config::kSheets>(params, latest[(use + 1) % 2], /*is_first=*/use == 0);
    __syncwarp();
    ptx::named_barrier_sync(kSpanBarrier, kWarpgroupThreads);
    return span;
  }
};

// One thread calls this, once the stage is free. It is one arrival at `landed`.
template <class Config>
DEVICE void start_copies(const Params& params, const Stage<Config>& stage, const Span span,
                         ptx::Mbarrier& landed) {
  const bool has_queries = Config::kHasChannelGates || uses_queries<Config>(span);
  if (!span.count) return landed.arrive();
  const int key_head = params.problem.group.quotient(span.head), outer = outer_of(params, span);
  const auto for_each_slab = [&](auto visit) {
    UNROLL
    for (int slab = 0; slab < Config::kKeyDim / kSlabChannels; ++slab) {
      visit(params.k, stage.kK + slab * Square::kBytes, slab * kSlabChannels);
      if (has_queries) visit(params.q, stage.kQ + slab * Square::kBytes, slab * kSlabChannels);
    }
  };
  landed.arrive_expecting((1 + has_queries) * Stage<Config>::Keys::kBytes);
  for_each_slab([&](const TensorMap& map, int tile, int channel) {
    ptx::tma_load(stage.address(tile), map, {channel, key_head, span.row, outer}, landed,
                  ptx::Eviction::normal);
  });
  UNROLL
  for (int sheet = 0; sheet < Config::kSheets; ++sheet) {  // V is loaded later
    const int channel = span.first_row + sheet * kSheetRows;
    if (sheet < span.sheets && channel < params.problem.value_dim)
      ptx::tma_prefetch_to_l2(params.v, {channel, span.head, span.row, outer});
  }
  if (span.count + span.tokens_left <= kAhead) return;
  for_each_slab([&](const TensorMap& map, int, int channel) {
    ptx::tma_prefetch_to_l2(map, {channel, key_head, span.row + kAhead, outer});
  });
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

// A warpgroup takes kCarried sheets of each piece, from its `first` on.
template <class Values, int kCarried, class Config>
DEVICE void carry_state(const Params& params, Ring<Config>& ring, int first) {
  NO_UNROLL
  for (uint32_t use = 0;;) {
    // The state is fetched while its first chunk is prepared.
    ring.landed.wait_full(use);
    const Span& span = ring.at(use).factors.span;
    if (!ptx::uniform(span.count)) return;
    const auto await = [&] {
      ring.prepared.wait_full(use);
      return ring.at(use);
    };
    const auto release = [&] {
      ring.prepared.empty(use++).arrive_as_warp();
      __syncwarp();  // so that ptxas sees a uniform loop
    };
    if (first < ptx::uniform(span.sheets)) {
      State<Config, Products<Config>, Values, kCarried>(params, ring.at(use), first).run(await, release);
    } else {
      NO_UNROLL
      for (bool has_more = true; has_more; release())
        has_more = ptx::uniform(await().factors.span.tokens_left);
    }
  }
}

}  // namespace attngen::linear::chunks::hopper
