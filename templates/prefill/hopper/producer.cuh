// The producer takes tiles from the queue and loads their Q, K and V, from the last keys to the first. The
// blackwell back end uses it too.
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
    } else if constexpr (Config::kUsesTma && Config::kTransposesValues) {
      transpose_values(storage_, warp - Loader::kWarps - 1);
    }
  }

 private:
  using QBuffer = typename Storage<Config>::QBuffer;
  using Loader = LoaderOf<Config>;
  static constexpr int kThreads = 32 * (Loader::kWarps + Config::kUsesTma);

  DEVICE void take_tile(uint32_t turn) {
    storage_.queue.take_next(params_.problem, params_.schedule, storage_.work(turn));
  }

  DEVICE void schedule_tiles() {
    for (uint32_t turn = 0; !storage_.work(turn).is_end(); ++turn) {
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
      const Work<Config>& work = storage_.work(turn);
      if (ptx::uniform(work.is_end())) return announce_end(turn);
      // A single Q buffer is free only after the last tile's last product, so the first keys go ahead of it.
      constexpr bool kQueriesFirst = Config::kQueryStages > 1;
      kQueriesFirst ? load_queries(work.tile, turn) : prefetch_queries(work.tile);
      // The next tile is drawn as late as hides the latency, since a block that draws early may take work
      // that another could start sooner. Reading a custom mask takes longer.
      const bool draws_early = Config::kUsesTma && work.is_sparse(params_.problem);
      NO_UNROLL
      for (int value_step = -1, key_step = work.first_step(params_.problem);;) {
        if (key_step < 0 && !draws_early) want_tile(turn + 1);
        loader_.load_round(work.tile, key_step, value_step);
        if (value_step < 0 && !kQueriesFirst) load_queries(work.tile, turn);
        if (value_step < 0 && draws_early) want_tile(turn + 1);
        if (key_step < 0) break;
        value_step = key_step;
        key_step = work.step_after(params_.problem, key_step);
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
    loader_.end();
  }

  const Params& params_;
  Storage<Config>& storage_;
  Loader loader_;
};

}  // namespace attngen::prefill::hopper
