// A warpgroup that multiplies steps of keys by one panel, whose weights stay in its registers. While it sums
// heads, the other two have the tensor cores.
#pragma once

#include "indexer/hopper/storage.cuh"
#include "indexer/output.cuh"
#include "ptx/wgmma.cuh"

namespace attngen::indexer::hopper {

template <class Config>
class Consumer {
 public:
  DEVICE Consumer(const Problem& problem, Storage<Config>& storage, int index)
      : problem_(problem), storage_(storage), index_(index) {}

  DEVICE void run() {
    Walk walk(problem_, blockIdx.x, gridDim.x);
    for (Work work; walk.advance(work);) {
      // A tile of one panel gives each consumer every third step. Otherwise each takes a panel, if there is
      // one.
      const bool shares_panel = work.rows <= problem_.panel_rows();
      const int panel = shares_panel ? 0 : index_, period = shares_panel ? kPanels : 1;
      const int steps = ptx::uniform(work.steps());
      int own_step = ptx::uniform(shares_panel                                ? index_
                                  : panel * problem_.panel_rows() < work.rows ? 0
                                                                              : steps);
      if (own_step < steps) load_panel(work, panel);
      NO_UNROLL
      for (int step = 0; step < steps; ++step, ++turn_) {
        storage_.steps.wait_full(turn_);
        if (step == own_step) {
          take_step(work.keys.start + step * kStepKeys);
          own_step += ptx::uniform(period);
        } else {
          release();
        }
      }
    }
  }

 private:
  static constexpr bool kIsFp4 = Storage<Config>::kIsFp4;
  using Products = float[kPanelColumns / 2];

  // Keys `upper_key` and 8 further are this lane's rows of the product. It stores the logits of `own_key`.
  DEVICE static int upper_key() { return threadIdx.x % kPanelThreads / 32 * 16 + ptx::lane() / 4; }
  DEVICE static int own_key() { return upper_key() + ptx::lane() % 2 * 8; }

  DEVICE void load_panel(const Work& work, int index) {
    const Panel panel(problem_, work, index);
    ptx::named_barrier_sync(1 + index_, kPanelThreads);
    if constexpr (!kIsFp4) panel.copy(storage_.queries[index_]);
    const float weight = panel.weight();
    if constexpr (kIsFp4) panel.widen<Config::kFormat>(storage_.queries[index_]);
    UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      const int query = index * problem_.panel_rows() + 2 * pair + ptx::lane() % 4 / 2;
      rows_[pair] = query < work.rows ? OutputRow::of(problem_, work.first_row + query) : OutputRow{};
    }
    storage_.weights[index_][threadIdx.x % kPanelThreads] = weight;
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
    ptx::named_barrier_sync(1 + index_, kPanelThreads);
    UNROLL
    for (int i = 0; i < kPanelColumns / 4; ++i)
      weights_[i] = storage_.weights[index_][i / 2 * 8 + ptx::lane() % 4 * 2 + i % 2];
  }

  DEVICE void release() {
    __syncwarp();
    if (ptx::lane() == 0) storage_.steps.release(turn_);
  }

  DEVICE void take_step(int first_key) {
    Products products;
    const int stage = storage_.steps.stage(turn_);
    const float scale = kIsFp4 ? 1 : __uint_as_float(storage_.key_scales[stage][own_key()]);
    multiply(products, stage);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(products);
    release();

    float sums[2][2][2] = {};  // of the quarter 2 i + j of the columns, for the two keys
    UNROLL
    for (int i = 0; i < kPanelColumns / 2; ++i) {
      float& sum = sums[i / 32][i / 16 % 2][i / 2 % 2];
      sum = add_head(sum, weights_[i / 4 * 2 + i % 2], products[i]);
    }
    const int key = first_key + own_key();
    if (problem_.panel_rows() == 2) {
      const auto half = [&](int i, int row) { return sums[i][0][row] + sums[i][1][row]; };
      rows_[0].store(problem_, key,
                     scale * quad_totals({{half(0, 0), half(0, 1)}, {half(1, 0), half(1, 1)}}));
    } else {
      UNROLL
      for (int pair = 0; pair < 2; ++pair) rows_[pair].store(problem_, key, scale * quad_totals(sums[pair]));
    }
  }

  DEVICE void multiply(Products& products, int stage) const {
    const ptx::Descriptor queries(ptx::shared_address(storage_.queries[index_].bytes));
    const uint32_t keys = ptx::shared_address(storage_.keys[stage]);
    if constexpr (kIsFp4) {
      Group<Config::kFormat> groups[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = upper_key() + 8 * half;
        groups[half] = {{ptx::load_shared(keys + key * storage_.kKeyBytes + ptx::lane() % 4 * 16)},
                        storage_.key_scales[stage][key]};
      }
      KeyFragments fragments;
      fragments.widen(groups, problem_.dim);
      ptx::wgmma_fence();
      UNROLL
      for (int k = 0; k < fragments.kSteps; ++k)
        ptx::wgmma_panel(products, fragments.steps[k], queries.at(WideQueries::offset(0, 2 * k)), k > 0);
    } else {
      ptx::wgmma_fence();
      UNROLL
      for (int k = 0; k < kMaxChannels / 32; ++k)
        ptx::wgmma_panel(products, ptx::Descriptor(keys).at(32 * k), queries.at(32 * k), k > 0);
    }
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  const int index_;
  uint32_t turn_ = 0;
  float weights_[kPanelColumns / 4];
  OutputRow rows_[2];  // the second only if a panel has four queries
};

}  // namespace attngen::indexer::hopper
