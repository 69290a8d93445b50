// One warp draws the block's items, finds their steps, and asks TMA for the tiles.
#pragma once

#include "attention/backward/hopper/storage.cuh"
#include "attention/backward/steps.cuh"
#include "device/ptx/bulk.cuh"

namespace attngen::backward::hopper {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage<Config>& storage) : params_(params), storage_(storage) {}

  DEVICE void run() {
    for (uint32_t item_use = 0; draw(item_use); ++item_use) {
      const Item& item = storage_.item(item_use);
      if (Storage<Config>::kHeldStages == 1) prefetch_held(item);
      Steps<Config> steps(params_.problem.forward, item);
      NO_UNROLL
      for (bool is_first = true;; is_first = false) {
        const Step step = steps.next();
        load_step(item, step);
        if (is_first) load_held(item, item_use);  // whose buffer is the later to be free
        if (step.is_last) break;
      }
    }
  }

 private:
  // No sooner than this, since other blocks may wait for the item from now on.
  DEVICE bool draw(uint32_t use) {
    const Schedule& schedule = params_.schedule;
    const Tiling& tiling = Config::kHoldsKeys ? schedule.keys : schedule.queries;
    const int count = tiling.offsets[params_.problem.forward.batch] * tiling.order.lanes;
    storage_.item_pipeline.wait_empty(use);
    const int ticket =
        ptx::uniform(ptx::lane() == 0 ? atomicAdd(&schedule.summary->tickets[int(Config::kPass)], 1) : 0);
    static_assert(sizeof(Item) <= 32 * sizeof(int));
    if (ptx::lane() < int(sizeof(Item) / sizeof(int))) {
      reinterpret_cast<int*>(&storage_.item(use))[ptx::lane()] =
          ticket < count ? reinterpret_cast<const int*>(tiling.items + ticket)[ptx::lane()] : 0;
    }
    storage_.item_pipeline.full(use).arrive_as_warp();
    return ticket < count;
  }

  // `visit` gets the offset in the tile, and the coordinates, of each slab.
  template <bool kIsKeys, class Tile, class Visit>
  DEVICE void for_each_slab(const RowMap& map, const Item& item, int first, int count, int query_head,
                            Visit visit) const {
    const attention::Problem& problem = params_.problem.forward;
    const RowMap::Box box =
        map.box(Side<kIsKeys>::token(item, first), count, Side<kIsKeys>::head(item, query_head));
    const int outer = (kIsKeys ? problem.cu_seqlens_k : problem.cu_seqlens_q) ? 0 : item.sequence.index;
    UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      const int at[] = {slab * kSlabChannels, box.row, box.inner, outer, box.rewind};
      visit(slab * Tile::kSlabBytes, at);
    }
  }

  template <bool kIsKeys, class Tile>
  DEVICE void load(const Tile& tile, const RowMap& map, const Item& item, int first, int count,
                   int query_head, ptx::Mbarrier& landed) const {
    constexpr bool kIsHeld = kIsKeys == Config::kHoldsKeys;
    for_each_slab<kIsKeys, Tile>(map, item, first, count, query_head, [&](int offset, const int (&at)[5]) {
      ptx::tma_load(ptx::shared_address(&tile) + offset, map.map, at, landed,
                    kIsHeld ? ptx::Eviction::first : ptx::Eviction::normal);
    });
  }

  DEVICE void prefetch_held(const Item& item) const {
    using Held = typename Storage<Config>::Held;
    if (!ptx::elect_one()) return;
    const auto& [qk, v] = params_.held;
    for_each_slab<Config::kHoldsKeys, typename Held::Qk>(
        qk, item, item.first, item.count, item.first_head,
        [&](int, const int (&at)[5]) { ptx::tma_prefetch_to_l2(params_.held.qk.map, at); });
    for_each_slab<Config::kHoldsKeys, typename Held::V>(
        v, item, item.first, item.count, item.first_head,
        [&](int, const int (&at)[5]) { ptx::tma_prefetch_to_l2(params_.held.v.map, at); });
  }

  DEVICE void load_held(const Item& item, uint32_t use) const {
    auto& pipeline = storage_.held_pipeline;
    const auto& held = storage_.held[pipeline.stage(use)];
    pipeline.wait_empty(use);
    if (!ptx::elect_one()) return;
    pipeline.full(use).arrive_expecting(sizeof held);
    load<Config::kHoldsKeys>(held.qk, params_.held.qk, item, item.first, item.count, item.first_head,
                             pipeline.full(use));
    load<Config::kHoldsKeys>(held.v, params_.held.v, item, item.first, item.count, item.first_head,
                             pipeline.full(use));
  }

  DEVICE void load_step(const Item& item, const Step& step) {
    constexpr int kWidth = Config::kWidth,
                  kStatisticBytes = Config::kHoldsKeys ? kStatistics * kWidth * sizeof(float) : 0;
    auto& pipeline = storage_.stream_pipeline;
    const uint32_t use = step_use_++, stage = pipeline.stage(use);
    const auto& streamed = storage_.streamed[stage];
    const int count = lesser(item.end - step.first, kWidth);
    pipeline.wait_empty(use);
    if (!ptx::elect_one()) return;
    storage_.steps[stage] = step;
    ptx::Mbarrier& landed = pipeline.full(use);
    landed.arrive_expecting(sizeof streamed + kStatisticBytes);
    load<!Config::kHoldsKeys>(streamed.qk, params_.streamed.qk, item, step.first, count, step.head, landed);
    load<!Config::kHoldsKeys>(streamed.v, params_.streamed.v, item, step.first, count, step.head, landed);
    if constexpr (Config::kHoldsKeys) {
      const int place = (item.first_slot + uint32_t(step.first) / kWidth) * params_.problem.forward.heads;
      ptx::bulk_load(ptx::shared_address(storage_.statistics[stage]),
                     params_.schedule.statistics + int64_t{place + step.head} * kStatistics * kWidth,
                     kStatisticBytes, landed);
    }
  }

  const Params& params_;
  Storage<Config>& storage_;
  uint32_t step_use_ = 0;
};

}  // namespace attngen::backward::hopper
