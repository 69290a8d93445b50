// The warp that streams keys into shared memory. A step is one box, or several where pages are small.
#pragma once

#include "indexer/hopper/storage.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"

namespace attngen::indexer::hopper {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage<Config>& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void run() {
    Walk walk(problem_, blockIdx.x, gridDim.x);
    for (Work work; walk.advance(work);) {
      prefetch_queries(work);
      load_keys(work);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  // The consumers are a ring of steps behind, and wait for their queries when they get here.
  DEVICE void prefetch_queries(const Work& work) const {
    NO_UNROLL
    for (int row = work.first_row; row < work.first_row + work.rows; ++row) {
      NO_UNROLL
      for (int head = ptx::lane(); head < problem_.heads; head += 32) {
        ptx::prefetch_to_l2(problem_.of_query<char>(problem_.q.values, row, head));
        ptx::prefetch_to_l2(problem_.of_query<char>(problem_.weights, row, head));
      }
    }
  }

  DEVICE void load_keys(const Work& work) {
    const int box_keys = params_.box_keys, end = work.keys.start + work.steps() * kStepKeys;
    for (int key = work.keys.start; key < end;) {
      const int own_key = key + ptx::lane() * box_keys;  // each lane looks up one box
      const Slot own = own_key < work.keys.end ? problem_.slot_of(work.first_row, own_key) : Slot{};
      NO_UNROLL
      for (int box = 0; box < 32 && key < end; ++box, key += box_keys) {
        const Slot slot{ptx::broadcast(greater(own.page, -1), box), ptx::broadcast(own.offset, box)};
        load_box(slot, key % kStepKeys, slot.exists() ? work.keys.end - key : 0);
      }
    }
  }

  // A slot that does not exist is out of bounds, where the copy engine reads zeros.
  DEVICE void load_box(Slot slot, int place, int wanted_keys) {
    auto& steps = storage_.steps;
    const int stage = steps.stage(turn_);
    if (place == 0) steps.wait_empty(turn_);
    if (ptx::elect_one()) {
      if (place == 0) steps.full(turn_).arrive_expecting(storage_.kStepBytes);
      ptx::tma_load(ptx::shared_address(&storage_.keys[stage][place * storage_.kKeyBytes]), params_.keys,
                    {0, slot.offset, slot.page}, steps.full(turn_),
                    problem_.is_paged() ? ptx::Eviction::first : ptx::Eviction::normal);
    }
    UNROLL
    for (int key = ptx::lane(), pass = 0; pass < kStepKeys / 32; ++pass, key += 32) {
      const Rows& scales = problem_.k.scales;
      const bool wanted = key < wanted_keys;
      if (key < params_.box_keys)
        ptx::copy_word_async(ptx::shared_address(&storage_.key_scales[stage][place + key]),
                             wanted ? scales.at(slot.page, slot.offset + key, 0) : scales.data,
                             wanted ? kScaleBytes : 0);
    }
    if (place + params_.box_keys == kStepKeys) steps.full(turn_++).arrive_after_copies();
  }

  const Params& params_;
  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t turn_ = 0;
};

}  // namespace attngen::indexer::hopper
