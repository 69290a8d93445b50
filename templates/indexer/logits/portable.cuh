// Logits on mma.sync. The block shares a tile's queries, and each warp takes a few of its keys at a time.
#pragma once

#include "indexer/logits/audit.h"
#include "indexer/logits/maxima.cuh"
#include "indexer/logits/warp_scores.cuh"

namespace attngen::indexer::portable {

template <class Spec, int kHeadChannels = kUsualChannels>
struct Config {
  static constexpr IndexFormat kFormat = Spec::format;  // of Q and K
  static constexpr bool kIsWide = kHeadChannels == kWideChannels;
};

constexpr int kThreads = kPanels * kPanelThreads, kWarps = kThreads / 32;

template <class Config>
struct Storage {
  WideQueries queries[kPanels];  // or the two halves of one wide panel
  float weights[kPanels * kPanelColumns];
  OutputRow rows[kPanels * kPanelColumns / 32];
};

template <class Config>
DEVICE void load_tile(const Problem& problem, const Segment& segment, Storage<Config>& storage) {
  const int thread = threadIdx.x, index = thread / kPanelThreads;
  __syncthreads();  // all warps are done with the tile before
  if (thread < segment.rows) storage.rows[thread] = OutputRow::of(problem, segment.first_row + thread);
  if (Config::kIsWide ? index < 2 : index * problem.panel_rows() < segment.rows) {
    const Panel<ColumnOrder::plain> panel(problem, segment, Config::kIsWide ? 0 : index);
    const float weight = panel.weight().value;
    panel.widen<Config::kFormat>(storage.queries[index], Config::kIsWide * index * kUsualChannels);
    storage.weights[thread] = weight;
  }
  __syncthreads();
}

template <class Config>
DEVICE void score_tile(const Problem& problem, const Segment& segment, Storage<Config>& storage, int warp) {
  constexpr int kKeys = kWarpKeys >> Config::kIsWide;
  using Stored = StoredKeys<Config::kFormat, Config::kIsWide>;
  const auto load = [&](int first_key) {
    return Stored(problem, [&](int octet) {
      const int unit = first_key + octet / 2 * kPageUnit, key = octet % 2 * 8 + ptx::lane() / 4;
      const Slot slot = unit < segment.keys.end ? problem.slot_of(segment.longest_row, unit) : Slot{};
      return Slot{unit + key < segment.keys.end ? slot.page : Slot::kNoPage, slot.offset + key};
    });
  };
  load_tile(problem, segment, storage);
  int first_key = segment.keys.start + warp * kKeys;
  Stored stored = load(first_key);
  for (; first_key < segment.keys.end; first_key += kWarps * kKeys) {
    KeyFragments keys[2];
    stored.widen(keys, problem.dim);
    const float scale = stored.scale();
    stored = load(first_key + kWarps * kKeys);  // in flight during the products
    NO_UNROLL
    for (int query = 0; query < segment.rows; ++query) {
      const float logit =
          scale * sum_heads<Config::kIsWide>(problem, storage.queries, storage.weights, keys, query);
      if (key_of_lane() < kKeys) storage.rows[query].store(problem, first_key + key_of_lane(), logit);
    }
  }
  if (!problem.has_maxima()) return;
  __syncthreads();  // the logits are written
  store_maxima(problem, segment, segment.keys, warp, kWarps);
}

template <class Config>
DEVICE void run(const Params& params) {
  const Problem& problem = params.problem;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  const int warp = ptx::uniform(threadIdx.x / 32);

  Scheduler scheduler(problem, blockIdx.x, gridDim.x);
  for (Segment segment; scheduler.advance(segment);) {
    if constexpr (Config::kIsWide) {
      const int end = segment.first_row + segment.rows;
      NO_UNROLL
      for (; segment.first_row < end; segment.first_row += segment.rows) {
        segment.rows = lesser(problem.panel_rows(), end - segment.first_row);
        score_tile(problem, segment, storage, warp);
      }
    } else {
      score_tile(problem, segment, storage, warp);
    }
  }
  clean(problem, warp * gridDim.x + blockIdx.x, kWarps * gridDim.x);
  if (problem.has_maxima()) clean_maxima(problem, warp * gridDim.x + blockIdx.x, kWarps * gridDim.x);
  __syncthreads();  // the block's logits are written
  Audit(problem, AuditingWarp{problem, [] {}}, warp, kWarps).run(blockIdx.x, gridDim.x);
}

}  // namespace attngen::indexer::portable
