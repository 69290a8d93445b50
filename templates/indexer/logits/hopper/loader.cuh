// The warp that streams keys into shared memory. A step is one box, or several where pages are small.
#pragma once

#include "device/ptx/tma.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/logits/hopper/storage.cuh"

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
    const int box_keys = params_.box_keys, steps = ptx::uniform(work.steps());
    auto& ring = storage_.steps;
    Slot own;  // each lane looks up one of the next 32 boxes
    NO_UNROLL
    for (int step = 0, box = 0; step < steps; ++step, ++turn_) {
      if (box % 32 == 0) {
        const int key = work.keys.start + (box + ptx::lane()) * box_keys;
        own = key < work.keys.end ? problem_.slot_of(work.longest_row, key) : Slot{};
      }
      ring.wait_empty(turn_);
      if (ptx::elect_one()) ring.full(turn_).arrive_expecting(storage_.kStepBytes + kStepKeys * kScaleBytes);
      NO_UNROLL
      for (int place = 0; place < kStepKeys; place += box_keys, ++box)
        load_box({ptx::broadcast(own.page, box % 32), ptx::broadcast(own.offset, box % 32)}, place);
    }
  }

  // A slot that does not exist is out of bounds, where the copy engine reads zeros.
  DEVICE void load_box(Slot slot, int place) {
    const int stage = storage_.steps.stage(turn_);
    const uint32_t keys = ptx::shared_address(&storage_.keys[stage][place * storage_.kKeyBytes]);
    const uint32_t scales = ptx::shared_address(&storage_.key_scales[stage][2 * place]);
    const auto eviction = problem_.is_paged() ? ptx::Eviction::first : ptx::Eviction::normal;
    if (!ptx::elect_one()) return;
    ptx::tma_load(keys, params_.keys, {0, slot.offset, slot.page}, storage_.steps.full(turn_), eviction);
    ptx::tma_load(scales, params_.scales, {slot.offset, slot.page}, storage_.steps.full(turn_), eviction);
  }

  const Params& params_;
  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t turn_ = 0;
};

}  // namespace attngen::indexer::hopper
