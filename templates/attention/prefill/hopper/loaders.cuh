// The ways of filling the K and V buffers. A round loads the keys of one step and the values of the step
// before it. Either may be missing.
#pragma once

#include "attention/parts/gather.cuh"
#include "attention/prefill/hopper/transpose.cuh"
#include "attention/prefill/params.h"
#include "device/ptx/tma.cuh"

namespace attngen::prefill::hopper {

template <class Config>
struct Step {
  Work<Config>* work;
  int index;  // negative if it is missing

  DEVICE bool exists() const { return index >= 0; }
  DEVICE const Tile& tile() const { return work->tile; }
  DEVICE attention::KeySpan span() const { return tile().keys.span(index, Config::kKeys); }
  DEVICE attention::KeyPlace look_up(const Problem& problem, int column) const {
    return attention::locate_column<Config>(problem, tile(), span(), column);
  }
  DEVICE void check(const Problem& problem, attention::KeyPlace& place) const {
    place.check<Config>(problem, work->tile, work->bad_page);
  }
  DEVICE attention::KeyPlace locate(const Problem& problem, int column) const {
    attention::KeyPlace place = look_up(problem, column);
    check(problem, place);
    return place;
  }
};

// Fills a stage with a step's keys from `keys_before` on. Once it is free, one thread calls `copy` with
// its address and the keys' coordinates.
template <class Config, class Buffer, class Pipeline, class Copy>
DEVICE void fill_by_tma(const Problem& problem, const KeyMap& keys, Buffer* buffers, Pipeline& pipeline,
                        uint32_t use, Step<Config> step, int keys_before, Copy copy) {
  const Tile& tile = step.tile();
  const attention::KeySpan span = step.span();
  const int first = keys_before ? lesser(span.first + keys_before, span.end) : span.first;
  const KeyMap::Box box =
      keys.box(tile.sequence.kv_first + first, lesser(span.end - first, Buffer::kRows), tile.kv_head);
  const int outer = problem.kv_outer > 1 ? tile.sequence.index : 0;
  const uint32_t start = ptx::shared_address(&buffers[pipeline.stage(use)]);
  pipeline.wait_empty(use);
  if (!ptx::elect_one()) return;
  pipeline.full(use).arrive_expecting(Buffer::kBytes);
  copy(start, box, outer);
}

// For keys that lie in a row: one thread asks for whole tiles.
template <class Config>
class TmaLoader {
 public:
  DEVICE TmaLoader(const Params& params, Storage<Config>& storage) : params_(params), storage_(storage) {}

  DEVICE void load_round(Step<Config> keys, Step<Config> values) {
    // 8-bit values have further to go, and are needed before the next keys.
    constexpr bool kValuesFirst = Config::kTransposesValues;
    if (kValuesFirst && values.exists()) load_values(values);
    if (keys.exists()) load_keys(keys);
    if (!kValuesFirst && values.exists()) load_values(values);
    use_ += keys.exists();
  }

  DEVICE void end() {
    if constexpr (Config::kTransposesValues) {
      if (threadIdx.x != 0) return;
      const uint32_t use = use_ * (Config::kKeys / storage_.kLandedKeys);
      storage_.landed_pipeline.wait_empty(use);
      storage_.landed_end = use;
      storage_.landed_pipeline.full(use).arrive();
    }
  }

 private:
  DEVICE void load_keys(Step<Config> step) {
    if constexpr (Storage<Config>::kStagesScales) {
      const auto scales = BlockScales<Config::kKeys>::find(params_.problem, step.tile(), step.span());
      storage_.k_pipeline.wait_empty(use_);
      if (ptx::lane() == 0) storage_.k_scales[storage_.k_pipeline.stage(use_)] = scales;
      __syncwarp();
    }
    load(params_.k, storage_.k, storage_.k_pipeline, use_, step);
  }

  DEVICE void load_values(Step<Config> step) {
    if constexpr (Config::kTransposesValues) {
      constexpr int kLandedKeys = Storage<Config>::kLandedKeys, kPieces = Config::kKeys / kLandedKeys;
      NO_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        load(params_.v, storage_.landed, storage_.landed_pipeline, (use_ - 1) * kPieces + piece, step,
             piece * kLandedKeys);
      }
    } else {
      load(params_.v, storage_.v, storage_.v_pipeline, use_ - 1, step);
    }
  }

  template <class Buffer, class Pipeline>
  DEVICE void load(const KeyMap& keys, Buffer* buffers, Pipeline& pipeline, uint32_t use, Step<Config> step,
                   int keys_before = 0) {
    const auto copy = [&](uint32_t start, KeyMap::Box box, int outer) {
      UNROLL
      for (int slab = 0; slab < Buffer::kSlabs; ++slab) {
        ptx::tma_load(start + slab * Buffer::kSlabBytes, keys.map,
                      {slab * kSlabChannels, box.row, box.inner, outer, box.rewind}, pipeline.full(use),
                      ptx::Eviction::last);
      }
    };
    fill_by_tma(params_.problem, keys, buffers, pipeline, use, step, keys_before, copy);
  }

  const Params& params_;
  Storage<Config>& storage_;
  uint32_t use_ = 0;  // of the next keys
};

// For paged caches: the whole warpgroup copies by cp.async, which beats a TMA box for every page of 16.
template <class Config>
class GatherLoader {
 public:
  DEVICE GatherLoader(const Params& params, Storage<Config>& storage)
      : problem_(params.problem), storage_(storage) {}

  DEVICE void load_round(Step<Config> keys, Step<Config> values) {
    using attention::Side;
    const Place value_place = key_place_;
    if (keys.exists()) {
      key_place_ = keys.locate(problem_, first_row() + ptx::lane() % kWarpRows);
      start<Side::keys>(storage_.k, storage_.k_pipeline, use_, key_place_, keys);
    }
    if constexpr (kQuantized) {
      // Values start a round early, so that each copy lands while the one before it is widened.
      ptx::commit_copies();
      if (values.exists())
        finish<Side::values>(storage_.v, storage_.v_pipeline, use_ - 1, value_place, values);
      if (!keys.exists()) return;
      start<Side::values>(storage_.v, storage_.v_pipeline, use_, key_place_, keys);
      ptx::commit_copies();
      finish<Side::keys>(storage_.k, storage_.k_pipeline, use_, key_place_, keys);
    } else if (values.exists()) {
      start<Side::values>(storage_.v, storage_.v_pipeline, use_ - 1, value_place, values);
    }
    use_ += keys.exists();
  }

  DEVICE void end() { ptx::drain_copies(); }  // those still in flight arrive on behalf of this thread

 private:
  using Place = attention::KeyPlace;
  static constexpr bool kQuantized = Config::kKeyFormat != KvDtype::same && !Config::kIs8Bit;
  static constexpr int kWarpRows = Config::kKeys / 4;

  DEVICE static int first_row() { return threadIdx.x / 32 * kWarpRows; }

  template <attention::Side kSide, class Buffer>
  DEVICE auto gather(Buffer& buffer) const {
    return attention::KvGather<Config, kSide, Buffer, kWarpRows, Config::kIs8Bit>(problem_, buffer,
                                                                                  first_row());
  }

  template <attention::Side kSide, class Buffer, class Pipeline>
  DEVICE void start(Buffer* buffers, Pipeline& pipeline, uint32_t use, Place place, Step<Config> step) {
    const auto rows = gather<kSide>(buffers[pipeline.stage(use)]);
    const char* row = rows.row(place, step.tile().kv_head);  // now, since all after the wait delays the copy
    pipeline.wait_empty(use);
    if constexpr (Storage<Config>::kIsPaired) {
      static_assert(!kQuantized);
      const int channels = kSide == attention::Side::keys ? problem_.head_dim.qk : problem_.head_dim.v;
      const int first_channel = Config::first_channel() + varying_zero(use);
      attention::RowGather<Buffer, kWarpRows, Config::kDtype>(buffers[pipeline.stage(use)], first_row())
          .start(row ? row + 2 * first_channel : nullptr, channels - first_channel);
    } else {
      rows.start(place, step.tile().kv_head, row);
    }
    if constexpr (!kQuantized) pipeline.full(use).arrive_after_copies();
  }

  template <attention::Side kSide, class Buffer, class Pipeline>
  DEVICE void finish(Buffer* buffers, Pipeline& pipeline, uint32_t use, Place place, Step<Config> step) {
    ptx::wait_for_copies<1>();
    gather<kSide>(buffers[pipeline.stage(use)]).finish(place, step.tile().kv_head);
    ptx::fence_async_proxy();
    pipeline.full(use).arrive();
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t use_ = 0;  // of the next keys
  Place key_place_;
};

// For paged caches under 8-bit queries: a warp copies 32 keys as they are, and transposes their values. With
// 64 keys a step, two warps take the keys and two the values.
template <class Config>
class TransposingLoader {
 public:
  static_assert(Config::kKeys == 64 || Config::kKeys == 128);

  DEVICE TransposingLoader(const Params& params, Storage<Config>& storage)
      : problem_(params.problem), storage_(storage) {}

  DEVICE void load_round(Step<Config> keys, Step<Config> values) {
    attention::KeyPlace place{};
    const int kv_head = keys.tile().kv_head;
    if (keys.exists()) {
      place = keys.locate(problem_, threadIdx.x % Config::kKeys);
      storage_.k_pipeline.wait_empty(use_);
      if (has_keys())
        copy(storage_.k[storage_.k_pipeline.stage(use_)], place.in(problem_.k, kv_head),
             problem_.head_dim.qk);
      storage_.k_pipeline.full(use_).arrive_after_copies();
    }
    ptx::commit_copies();
    if (values.exists()) transpose(use_ - 1);
    if (!keys.exists()) return;
    if (has_values()) copy(storage_.landed[0], place.in(problem_.v, kv_head), problem_.head_dim.v);
    ptx::commit_copies();
    ++use_;
  }

  DEVICE void end() { ptx::drain_copies(); }  // those still in flight arrive on behalf of this thread

 private:
  DEVICE static int first_row() { return threadIdx.x % Config::kKeys / 32 * kTransposedKeys; }
  DEVICE static bool has_keys() { return Config::kKeys == 128 || threadIdx.x < 64; }
  DEVICE static bool has_values() { return Config::kKeys == 128 || threadIdx.x >= 64; }

  template <class Buffer>
  DEVICE static void copy(Buffer& buffer, const char* lane_row, int channels) {
    attention::RowGather<Buffer, kTransposedKeys, Config::kDtype>(buffer, first_row())
        .start(lane_row, channels / 2);
  }

  DEVICE void transpose(uint32_t use) {
    ptx::wait_for_copies<1>();
    storage_.v_pipeline.wait_empty(use);
    __syncwarp();
    if (has_values())
      transpose_keys<2>(storage_.landed[0], first_row(), storage_.v[storage_.v_pipeline.stage(use)],
                        first_row());
    ptx::fence_async_proxy();
    storage_.v_pipeline.full(use).arrive();
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t use_ = 0;  // of the next keys
};

}  // namespace attngen::prefill::hopper
