// Logits by mma.sync in bfloat16, which holds both formats exactly. The block shares a tile's queries, and
// each warp takes 32 keys at a time, straight from global memory.
#pragma once

#include "device/ptx/mma.cuh"
#include "indexer/logits/audit.h"
#include "indexer/logits/output.cuh"
#include "indexer/logits/panel.cuh"

namespace attngen::indexer::portable {

constexpr int kWarps = kPanels * kPanelThreads / 32;
constexpr int kWarpKeys = 32;

struct Storage {
  WideQueries queries[kPanels];
  float weights[kPanels * kPanelColumns];
  OutputRow rows[kPanels * kPanelColumns / 32];
};

// A lane's part of 32 keys. Those that do not exist are zeros.
template <IndexFormat kFormat>
struct StoredKeys {
  Group<kFormat> groups[2][2] = {};  // key 16 i + 8 j + lane / 4

  DEVICE StoredKeys(const Problem& problem, const Work& work, int first_key) {
    const int group = ptx::lane() % 4;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int unit = first_key + kPageUnit * i;
      const Slot slot = unit < work.keys.end ? problem.slot_of(work.longest_row, unit) : Slot{};
      UNROLL
      for (int j = 0; j < 2; ++j) {
        const int key = 8 * j + ptx::lane() / 4;
        if (!slot.exists() || unit + key >= work.keys.end) continue;
        groups[i][j].scales =
            *reinterpret_cast<const uint32_t*>(problem.k.scales.at(slot.page, slot.offset + key, 0));
        if (group * kGroupChannels < problem.dim)
          groups[i][j].load(problem.k.values.at(slot.page, slot.offset + key, 0), group);
      }
    }
  }

  // Of the key whose total quad_totals gives this lane.
  DEVICE float scale() const {
    if constexpr (kFormat == IndexFormat::fp4) return 1;
    const auto of = [&](int i) { return ptx::lane() & 1 ? groups[i][1].scales : groups[i][0].scales; };
    return fabsf(__uint_as_float(ptx::lane() & 2 ? of(1) : of(0)));
  }
};

// Lane 2 i + j of a quad gets the quad's total of sums[i][j].
DEVICE float quad_totals(const float (&sums)[2][2]) {
  const auto exchange = [](float lower, float upper, int distance) {
    const bool is_upper = threadIdx.x & distance;
    return (is_upper ? upper : lower) + __shfl_xor_sync(ptx::kAllLanes, is_upper ? lower : upper, distance);
  };
  return exchange(exchange(sums[0][0], sums[0][1], 1), exchange(sums[1][0], sums[1][1], 1), 2);
}

// One query's unscaled logit for one of the keys.
DEVICE float sum_heads(const Problem& problem, const Storage& storage, const KeyFragments (&keys)[2],
                       int query) {
  const int lane = ptx::lane(), first = query << problem.head_bits;
  float sums[2][2] = {};
#pragma unroll 2
  for (int column = first; column < first + problem.heads; column += 8) {
    const uint32_t tile = ptx::shared_address(storage.queries[column / kPanelColumns].bytes);
    const uint32_t start = WideQueries::offset(column % kPanelColumns + lane % 8, lane / 8);
    float products[2][4] = {};
    UNROLL
    for (int step = 0; step < KeyFragments::kSteps; step += 2) {
      uint32_t q[4];
      ptx::load_matrices(q, tile + WideQueries::advance(start, 0, 2 * step));
      UNROLL
      for (int i = 0; i < 4; ++i)
        ptx::mma<Dtype::bf16>(products[i % 2], keys[i % 2].steps[step + i / 2], q[i / 2 * 2],
                              q[i / 2 * 2 + 1]);
    }
    const float* weights = &storage.weights[column + 2 * (lane % 4)];
    UNROLL
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 4][i / 2 % 2];
      sum = add_head(sum, weights[i % 2], products[i / 4][i % 4]);
    }
  }
  return quad_totals(sums);
}

template <IndexFormat kFormat>
DEVICE void load_tile(const Problem& problem, const Work& work, Storage& storage) {
  const int thread = threadIdx.x, index = thread / kPanelThreads;
  __syncthreads();
  if (thread < work.rows) storage.rows[thread] = OutputRow::of(problem, work.first_row + thread);
  if (index * problem.panel_rows() < work.rows) {
    const Panel<ColumnOrder::plain> panel(problem, work, index);
    const float weight = panel.weight().value;
    panel.widen<kFormat>(storage.queries[index]);
    storage.weights[thread] = weight;
  }
  __syncthreads();
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage) <= Config::kSharedBytes && Config::kThreads == 32 * kWarps);
  const Problem& problem = params.problem;
  auto& storage = ptx::shared_storage<Storage>();
  const int warp = ptx::uniform(threadIdx.x / 32), own_key = ptx::lane() % 4 * 8 + ptx::lane() / 4;

  Walk walk(problem, blockIdx.x, gridDim.x);
  for (Work work; walk.advance(work);) {
    load_tile<Config::kFormat>(problem, work, storage);
    int first_key = work.keys.start + warp * kWarpKeys;
    StoredKeys<Config::kFormat> stored(problem, work, first_key);
    for (; first_key < work.keys.end; first_key += kWarps * kWarpKeys) {
      KeyFragments keys[2];
      UNROLL
      for (int i = 0; i < 2; ++i) keys[i].widen(stored.groups[i], problem.dim);
      const float scale = stored.scale();
      stored = {problem, work, first_key + kWarps * kWarpKeys};  // in flight during the products
      NO_UNROLL
      for (int query = 0; query < work.rows; ++query) {
        const float logit = scale * sum_heads(problem, storage, keys, query);
        const OutputRow& row = storage.rows[query];
        const int key = first_key + own_key;
        problem.out_bytes == 4 ? row.store<float>(key, logit) : row.store<Bf16Bits>(key, logit);
      }
    }
  }
  clean(problem, warp * gridDim.x + blockIdx.x, kWarps * gridDim.x);
  __syncthreads();
  Audit(problem, AuditingWarp{problem, [] {}}, warp, kWarps).run(blockIdx.x, gridDim.x);
}

}  // namespace attngen::indexer::portable
