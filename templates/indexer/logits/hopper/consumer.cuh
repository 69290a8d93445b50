// A warpgroup that multiplies steps of keys by one panel, whose weights stay in its registers. While it sums
// heads, the other two have the tensor cores. Those sums take most of the issue slots, so the loop does
// little else.
#pragma once

#include "device/products.cuh"
#include "device/ptx/tma.cuh"
#include "indexer/logits/hopper/storage.cuh"
#include "indexer/logits/output.cuh"

namespace attngen::indexer::hopper {

template <class Config>
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage<Config>& storage, int index)
      : problem_(params.problem),
        storage_(storage),
        index_(index),
        own_scale_(own_key() + (own_key() & -params.box_keys)) {}

  DEVICE void run() {
    if (index_ == kPanels - 1) hand_over();
    Walk walk(problem_, blockIdx.x, gridDim.x);
    for (Work work; walk.advance(work);) {
      // With one panel, each consumer takes every third step. Otherwise each takes a panel, if there is one.
      const int panels = ptx::uniform(ceil_div(work.rows << problem_.head_bits, kPanelColumns));
      const int steps = ptx::uniform(work.steps());
      const int first = panels == 1 ? lesser(index_, steps) : index_ < panels ? 0 : steps;
      if (first < steps) load_panel(work, panels == 1 ? 0 : index_);
      pass(first);
      const Steps own{steps - first, work.keys.start + first * kStepKeys, panels};
      if (problem_.out_bytes == 4) {
        problem_.panel_rows() == 2 ? take<2, float>(own) : take<4, float>(own);
      } else {
        problem_.panel_rows() == 2 ? take<2, Bf16Bits>(own) : take<4, Bf16Bits>(own);
      }
    }
    __syncwarp();
    if (ptx::elect_one()) storage_.logits_written.arrive();
  }

 private:
  static constexpr bool kIsFp4 = Storage<Config>::kIsFp4;
  static constexpr int kLaneColumns = kPanelColumns / 4;
  static constexpr int kPanelBarriers = 1, kTurnBarriers = kPanelBarriers + kPanels;
  using Products = float[2 * kLaneColumns];

  // From this consumer's first to the end of the work.
  struct Steps {
    int count, first_key, panels;
  };

  // This key of a step and the one 8 further are the lane's rows of the product.
  DEVICE static int upper_key() { return threadIdx.x % kPanelThreads / 32 * 16 + ptx::lane() / 4; }
  DEVICE static int own_key() { return upper_key() + ptx::lane() % 2 * 8; }  // the one that it stores

  DEVICE void load_panel(const Work& work, int index) {
    const Panel<ColumnOrder::by_lane> panel(problem_, work, index);
    const int first_column = ptx::lane() % 4 * kLaneColumns;
    const int query = index * problem_.panel_rows() + (first_column >> problem_.head_bits);
    ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    if constexpr (!kIsFp4) panel.copy(storage_.queries[index_]);
    const Weight weight = panel.weight();
    if constexpr (kIsFp4) panel.widen<Config::kFormat>(storage_.queries[index_]);
    row_ = query < work.rows ? OutputRow::of(problem_, work.first_row + query) : OutputRow{};
    storage_.weights[index_][threadIdx.x % kPanelThreads] = weight.value;
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
    if constexpr (kIsFp4) {
      ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    } else if (ptx::uniform(ptx::named_barrier_any(kPanelBarriers + index_, kPanelThreads,
                                                   weight.has_negative_scale))) {
      panel.apply_signs(storage_.queries[index_]);
      __syncwarp();
      ptx::fence_async_proxy();
      ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    }
    UNROLL
    for (int i = 0; i < kLaneColumns; ++i) weights_[i] = storage_.weights[index_][first_column + i];
  }

  // Three consumers with a panel each start their products in a fixed order, or they would all sum at once.
  DEVICE void await_tensor_cores() const {
    ptx::named_barrier_sync(kTurnBarriers + index_, 2 * kPanelThreads);
  }
  DEVICE void hand_over() const {
    ptx::named_barrier_arrive(kTurnBarriers + (index_ + 1) % kPanels, 2 * kPanelThreads);
  }

  DEVICE void release() {
    __syncwarp();
    if (ptx::elect_one()) storage_.steps.release(turn_);
    ++turn_;
  }

  // It waits even for the steps of others, or it could mistake a barrier's phase.
  DEVICE void pass(int steps) {
    NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      storage_.steps.wait_full(turn_);
      release();
    }
  }

  template <int kPanelRows, class Logit>
  DEVICE void take(Steps steps) {
    const int period = steps.panels == 1 ? kPanels : 1;
    NO_UNROLL
    for (int left = steps.count, key = steps.first_key + own_key(); left > 0;
         left -= period, key += period * kStepKeys) {
      take_step<kPanelRows, Logit>(key, steps.panels == kPanels);
      if (period > 1) pass(lesser(period, left) - 1);
    }
  }

  template <int kPanelRows, class Logit>
  DEVICE void take_step(int key, bool is_ordered) {
    Products products;
    const int stage = storage_.steps.stage(turn_);
    storage_.steps.wait_full(turn_);
    multiply(products, stage, is_ordered);
    if (is_ordered) hand_over();
    const auto scale_at = [&](int place) {
      return kIsFp4 ? 1 : __uint_as_float(storage_.key_scales[stage][place]);
    };
    const float own_scale = scale_at(own_scale_), other_scale = scale_at(own_scale_ ^ 8);
    if (!kIsFp4 && __any_sync(ptx::kAllLanes, own_scale < 0)) {  // tested while the tensor cores work
      warpgroup::mma_wait(products);
      apply_signs(products, own_scale);
    }
    warpgroup::mma_wait(products);
    release();

    float sums[4] = {};  // two for each key, so that no add waits for the one before
    UNROLL
    for (int i = 0; i < 2 * kLaneColumns; ++i)
      sums[i % 4] = add_head(sums[i % 4], weights_[i / 4 * 2 + i % 2], products[i]);
    const float upper = sums[0] + sums[1], lower = sums[2] + sums[3];
    float own = ptx::lane() % 2 ? lower : upper;
    const float other = ptx::lane() % 2 ? upper : lower;
    if constexpr (kPanelRows == 2) {  // two lanes share a query
      own += __shfl_xor_sync(ptx::kAllLanes, other, 1);
    } else {
      row_.store<Logit>(key ^ 8, fabsf(other_scale) * other);
    }
    row_.store<Logit>(key, fabsf(own_scale) * own);
  }

  // Negates the products of the keys whose scales are negative, since only a size can follow the ReLU.
  DEVICE static void apply_signs(Products& products, float own_scale) {
    const auto sign_of_lane = [&](int lane) {
      return __shfl_sync(ptx::kAllLanes, own_scale, lane) < 0 ? -1.f : 1.f;
    };
    const float upper = sign_of_lane(ptx::lane() & ~1), lower = sign_of_lane(ptx::lane() | 1);
    UNROLL
    for (int i = 0; i < 2 * kLaneColumns; ++i) products[i] *= i % 4 < 2 ? upper : lower;
  }

  DEVICE void multiply(Products& products, int stage, bool is_ordered) const {
    if constexpr (kIsFp4) {
      const uint32_t keys = ptx::shared_address(storage_.keys[stage]) + ptx::lane() % 4 * 16;
      Group<Config::kFormat> groups[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = upper_key() + 8 * half;
        groups[half] = {{ptx::load_shared(keys + key * storage_.kKeyBytes)},
                        storage_.key_scales[stage][own_scale_ & ~8 | 8 * half]};
      }
      KeyFragments fragments;
      fragments.widen(groups, problem_.dim);
      if (is_ordered) await_tensor_cores();
      warpgroup::mma_ABt<Dtype::bf16>(products, fragments.steps, queries_);
    } else {
      if (is_ordered) await_tensor_cores();
      warpgroup::mma_ABt<Dtype::fp8>(products, keys_.after(stage * storage_.kStepBytes), queries_);
    }
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  const int index_;
  const int own_scale_;  // where own_key's is among a step's
  const warpgroup::Operand<std::conditional_t<kIsFp4, WideQueries, Fp8Queries>> queries_{
      ptx::shared_address(storage_.queries[index_].bytes)};
  const warpgroup::Operand<SwizzledTile<kStepKeys, kMaxChannels / 2>> keys_{
      ptx::shared_address(storage_.keys)};
  uint32_t turn_ = 0;
  float weights_[kLaneColumns];
  OutputRow row_;
};

}  // namespace attngen::indexer::hopper
