// The producer takes tiles from the queue and loads their Q, K and V, from the last keys to the first. The
// blackwell back end uses it too.
#pragma once

#include "attention/prefill/hopper/relay_loader.cuh"
#include "attention/prefill/hopper/run_loader.cuh"

namespace attngen::prefill::hopper {

template <class Config>
class Producer {
 public:
  DEVICE Producer(const Params& params, Storage<Config>& storage)
      : params_(params), storage_(storage), loader_(params, storage) {}

  DEVICE void run() {
    const int warp = ptx::uniform(threadIdx.x / 32);
    if (warp < kWarps) {
      load_tiles(/*schedules=*/!kSchedulesApart && warp == 0);
    } else if (kSchedulesApart && warp == kWarps) {
      schedule_tiles();
    } else if constexpr (Config::kUsesTma && Config::kTransposesValues) {
      transpose_values(storage_, warp - kWarps - 1);
    }
  }

 private:
  using QBuffer = typename Storage<Config>::QBuffer;
  using PagedLoader =
      std::conditional_t<Config::kTransposesValues, TransposingLoader<Config>,
                         std::conditional_t<Config::kCopiesRuns, RunLoader<Config>, GatherLoader<Config>>>;
  using Loader = std::conditional_t<Config::kRelays, RelayLoader<Config>,
                                    std::conditional_t<Config::kUsesTma, TmaLoader<Config>, PagedLoader>>;
  static constexpr int kWarps = Config::kLoadingWarps;
  // A warp of its own finds the next tile while this one is loaded, and neither needs the registers for both.
  static constexpr bool kSchedulesApart = kWarps < 4;
  static constexpr int kThreads = 32 * (kWarps + kSchedulesApart);

  static constexpr int kSlots = Storage<Config>::kTileSlots;
  // A single Q buffer is free only after the last tile's last product, so it cannot be loaded ahead.
  static constexpr bool kQueriesAhead = Config::kQueryStages > 1;

  // Finding a tile takes about this many steps. A block that draws any earlier may take work that another
  // could start sooner.
  static constexpr int kDrawSteps = 2;

  // A short tile leaves no time to wait, and reading a custom mask takes long.
  DEVICE bool draws_at_once(const Work<Config>& work) const {
    return kSchedulesApart &&
           ptx::uniform(work.is_sparse(params_.problem) ||
                        (work.has_many_successors && work.tile.keys.steps <= 2 * kDrawSteps));
  }

  DEVICE void take_tile(uint32_t use) {
    storage_.queue.take_next(params_.problem, params_.schedule, storage_.work(use));
    if (ptx::lane() == 0) storage_.described[use % kSlots].arrive();
  }
  DEVICE void await_tile(uint32_t use) { storage_.described[use % kSlots].wait(use / kSlots % 2); }

  DEVICE void schedule_tiles() {
    for (uint32_t use = 0;; ++use) {
      take_tile(use);
      const Work<Config>& work = storage_.work(use);
      if (!kQueriesAhead) prefetch_queries(use);
      publish(use);
      if (ptx::uniform(work.is_end())) return;
      if (!draws_at_once(work)) ptx::named_barrier_sync(kTileWanted, kThreads);
    }
  }

  DEVICE void want_tile(uint32_t use) {
    if constexpr (kSchedulesApart) {
      ptx::named_barrier_arrive(kTileWanted, kThreads);
    } else {
      take_tile(use);
      kQueriesAhead ? publish(use) : prefetch_queries(use);
    }
  }

  DEVICE void load_tiles(bool schedules) {
    Step<Config> values{&storage_.work(0), -1};
    for (uint32_t use = 0;; ++use) {
      if (schedules) want_tile(use);
      await_tile(use);
      Work<Config>& work = storage_.work(use);
      const bool is_end = ptx::uniform(work.is_end());
      bool has_drawn = is_end || draws_at_once(work);
      bool owes_queries = schedules && !kQueriesAhead;
      Step<Config> keys{&work, is_end ? -1 : work.first_step(params_.problem)};
      // Where tiles are chained, their last values go in a round with the next tile's first keys.
      NO_UNROLL
      do {
        loader_.load_round(keys, values);
        if (owes_queries) publish(use), owes_queries = false;
        values = keys;
        if (keys.exists()) keys.index = work.step_after(params_.problem, keys.index);
        if (kSchedulesApart && !has_drawn && keys.index < kDrawSteps) want_tile(use + 1), has_drawn = true;
      } while ((Storage<Config>::kChainsTiles ? keys : values).exists());
      if (is_end) return loader_.end();
      if (!Config::kUsesTma && work.bad_page)
        params_.problem.alarm.raise(Demand::page_table, work.tile.sequence.index, work.bad_page);
    }
  }

  template <class Action>
  DEVICE void for_each_slab(const Tile& tile, Action action) const {
    const int first_row = Config::kRelays ? blockIdx.x % 2 * kWarpgroupRows : 0;
    const int token = tile.sequence.q_first + tile.query(first_row).token;
    const int channel = Config::kRelays ? 0 : Config::first_channel();
    const int outer = params_.problem.cu_seqlens_q ? 0 : tile.sequence.index;
    UNROLL
    for (int slab = 0; slab < QBuffer::kSlabs; ++slab) {
      const int at[] = {channel + slab * kSlabChannels, tile.first_head, token, outer};
      action(slab, at);
    }
  }

  DEVICE void prefetch_queries(uint32_t use) const {
    const Work<Config>& work = storage_.work(use);
    if (ptx::lane() != 0 || work.is_end()) return;
    for_each_slab(work.tile, [&](int, const int (&at)[4]) { ptx::tma_prefetch_to_l2(params_.q, at); });
  }

  // Hands the consumers a tile with its queries, or the end. The warp that wrote its description calls this.
  DEVICE void publish(uint32_t use) {
    auto& pipeline = storage_.q_pipeline;
    const Work<Config>& work = storage_.work(use);
    if (ptx::lane() == 0) {
      pipeline.wait_empty(use);
      if (work.is_end()) {
        pipeline.full(use).arrive();
      } else {
        const int rows = Config::kRelays ? kWarpgroupRows : params_.schedule.tile_rows();
        pipeline.full(use).arrive_expecting(rows * QBuffer::kSlabs * kSlabRowBytes);
        const uint32_t start = storage_.q_address(use);
        for_each_slab(work.tile, [&](int slab, const int (&at)[4]) {
          ptx::tma_load(start + slab * QBuffer::kSlabBytes, params_.q, at, pipeline.full(use),
                        ptx::Eviction::first);
        });
      }
    }
    __syncwarp();
  }

  const Params& params_;
  Storage<Config>& storage_;
  Loader loader_;
};

}  // namespace attngen::prefill::hopper
