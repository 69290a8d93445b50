// The producer takes tiles from the queue and loads their Q, K and V, from the last keys to the first.
#pragma once

#include "prefill/hopper/loaders.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Producer {
 public:
  DEVICE Producer(const Params& params, Storage<Config>& storage)
      : params_(params), storage_(storage), loader_(params, storage) {}

  // With TMA a warp of its own schedules, as none has the registers for both.
  DEVICE void run() {
    const int warp = ptx::uniform(threadIdx.x / 32);
    if (warp < Loader::kWarps) {
      load_tiles();
    } else if (Config::kUsesTma && warp == Loader::kWarps) {
      schedule_tiles();
    }
  }

 private:
  using QBuffer = typename Storage<Config>::QBuffer;
  using Loader = std::conditional_t<Config::kUsesTma, TmaLoader<Config>, GatherLoader<Config>>;
  static constexpr int kThreads = 32 * (Loader::kWarps + Config::kUsesTma);

  DEVICE void take_tile(uint32_t turn) {
    storage_.queue.take_next(params_.problem, params_.schedule, Config::kKeys, storage_.tile(turn));
  }

  DEVICE void schedule_tiles() {
    for (uint32_t turn = 0; !TileQueue::is_end(storage_.tile(turn)); ++turn) {
      ptx::named_barrier_sync(kTileWanted, kThreads);
      take_tile(turn + 1);
      ptx::named_barrier_arrive(kTileReady, kThreads);
    }
  }

  DEVICE void want_tile(uint32_t turn) {
    if constexpr (Config::kUsesTma) {
      ptx::named_barrier_arrive(kTileWanted, kThreads);
    } else if (threadIdx.x < 32) {
      take_tile(turn);
    }
  }

  DEVICE void load_tiles() {
    for (uint32_t turn = 0;; ++turn) {
      const Tile& tile = storage_.tile(turn);
      if (TileQueue::is_end(tile)) return announce_end(turn);
      const int steps = tile.keys.steps;
      // A single Q buffer is free only after the last tile's last product, so the first keys go ahead of it.
      constexpr bool kQueriesFirst = Config::kQueryStages > 1;
      kQueriesFirst ? load_queries(tile, turn) : prefetch_queries(tile);
      NO_UNROLL
      for (int step = steps - 1; step >= -1; --step) {
        // As late as hides the latency: a block that draws early may take work that another could start
        // sooner.
        if (step < 0) want_tile(turn + 1);
        loader_.load_round(tile, step, step >= 0, step < steps - 1);
        if (!kQueriesFirst && step == steps - 1) load_queries(tile, turn);
      }
      ptx::named_barrier_sync(kTileReady, kThreads);
    }
  }

  template <class Action>
  DEVICE void for_each_slab(const Tile& tile, Action action) const {
    const int token = tile.sequence.q_first + tile.query(0).token;
    const int outer = params_.problem.cu_seqlens_q ? 0 : tile.sequence.index;
    UNROLL
    for (int slab = 0; slab < QBuffer::kSlabs; ++slab) {
      const int at[] = {slab * kSlabChannels, tile.first_head, token, outer};
      action(slab, at);
    }
  }

  DEVICE void prefetch_queries(const Tile& tile) const {
    if (threadIdx.x != 0) return;
    for_each_slab(tile, [&](int, const int (&at)[4]) { ptx::tma_prefetch_to_l2(params_.q, at); });
  }

  DEVICE void load_queries(const Tile& tile, uint32_t turn) {
    auto& pipeline = storage_.q_pipeline;
    if (threadIdx.x == 0) {
      pipeline.wait_empty(turn);
      pipeline.full(turn).arrive_expecting(QBuffer::kBytes);
      const uint32_t start = ptx::shared_address(&storage_.q[pipeline.stage(turn)]);
      for_each_slab(tile, [&](int slab, const int (&at)[4]) {
        ptx::tma_load(start + slab * QBuffer::kSlabBytes, params_.q, at, pipeline.full(turn),
                      ptx::Eviction::first);
      });
    }
    __syncwarp();
  }

  DEVICE void announce_end(uint32_t turn) {
    if (threadIdx.x == 0) {
      storage_.q_pipeline.wait_empty(turn);
      storage_.q_pipeline.full(turn).arrive();
    }
    // Copies still in flight arrive on behalf of this thread.
    if constexpr (!Config::kUsesTma) {
      ptx::commit_copies();
      ptx::wait_for_copies<0>();
    }
  }

  const Params& params_;
  Storage<Config>& storage_;
  Loader loader_;
};

}  // namespace attngen::prefill::hopper
