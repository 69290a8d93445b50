// Logits by mma.sync in bfloat16, which holds both formats exactly. The block shares a tile's queries, and
// each warp takes 32 keys at a time, straight from global memory.
#pragma once

#include "device/products.cuh"
#include "indexer/logits/audit.h"
#include "indexer/logits/operands.cuh"
#include "indexer/logits/output.cuh"

namespace attngen::indexer::portable {

template <class Spec>
struct Config {
  static constexpr IndexFormat kFormat = Spec::format;  // of Q and K
};

constexpr int kThreads = kPanels * kPanelThreads, kWarps = kThreads / 32;
constexpr int kWarpKeys = 32;  // two bands

template <class Config>
struct Storage {
  WideQueries queries[kPanels];
  float weights[kPanels * kPanelColumns];
  OutputRow rows[kPanels * kPanelColumns / 32];
};

// A lane's part of 32 keys. Those that do not exist are zeros.
template <IndexFormat kFormat>
struct StoredKeys {
  Group<kFormat> groups[2][2] = {};  // key 16 i + 8 j + lane / 4

  DEVICE StoredKeys(const Problem& problem, const Segment& segment, int first_key) {
    const int group = ptx::lane() % 4;
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const int unit = first_key + kPageUnit * i;
      const Slot slot = unit < segment.keys.end ? problem.slot_of(segment.longest_row, unit) : Slot{};
      UNROLL
      for (int j = 0; j < 2; ++j) {
        const int key = 8 * j + ptx::lane() / 4;
        if (!slot.exists() || unit + key >= segment.keys.end) continue;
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

// One query against the warp's keys, eight heads at a time. Each lane gets one key's unscaled logit.
template <class Config>
DEVICE float sum_heads(const Problem& problem, const Storage<Config>& storage, const KeyFragments (&keys)[2],
                       int query) {
  const int lane = ptx::lane(), first = query << problem.head_bits;
  float sums[2][2] = {};
#pragma unroll 2
  for (int column = first; column < first + problem.heads; column += 8) {
    // S = K Qᵀ, with a row for each key and a column for each head
    const warp::Operand<WideQueries> queries{
        ptx::shared_address(storage.queries[column / kPanelColumns].bytes), column % kPanelColumns};
    float scores[2][4] = {};
    warp::mma_ABt<Dtype::bf16>(scores, keys, queries);
    // sum += weight * ReLU(S)
    const float* weights = &storage.weights[column + 2 * (lane % 4)];
    UNROLL
    for (int i = 0; i < 8; ++i) {
      float& sum = sums[i / 4][i / 2 % 2];
      sum = add_head(sum, weights[i % 2], scores[i / 4][i % 4]);
    }
  }
  return quad_totals(sums);
}

template <class Config>
DEVICE void load_tile(const Problem& problem, const Segment& segment, Storage<Config>& storage) {
  const int thread = threadIdx.x, index = thread / kPanelThreads;
  __syncthreads();  // all warps are done with the tile before
  if (thread < segment.rows) storage.rows[thread] = OutputRow::of(problem, segment.first_row + thread);
  if (index * problem.panel_rows() < segment.rows) {
    const Panel<ColumnOrder::plain> panel(problem, segment, index);
    const float weight = panel.weight().value;
    panel.widen<Config::kFormat>(storage.queries[index]);
    storage.weights[thread] = weight;
  }
  __syncthreads();
}

template <class Config>
DEVICE void run(const Params& params) {
  const Problem& problem = params.problem;
  auto& storage = ptx::shared_storage<Storage<Config>>();
  const int warp = ptx::uniform(threadIdx.x / 32), own_key = ptx::lane() % 4 * 8 + ptx::lane() / 4;

  Scheduler scheduler(problem, blockIdx.x, gridDim.x);
  for (Segment segment; scheduler.advance(segment);) {
    load_tile(problem, segment, storage);
    int first_key = segment.keys.start + warp * kWarpKeys;
    StoredKeys<Config::kFormat> stored(problem, segment, first_key);
    for (; first_key < segment.keys.end; first_key += kWarps * kWarpKeys) {
      KeyFragments keys[2];
      UNROLL
      for (int i = 0; i < 2; ++i) widen_keys(keys[i], stored.groups[i], problem.dim);
      const float scale = stored.scale();
      stored = {problem, segment, first_key + kWarps * kWarpKeys};  // in flight during the products
      NO_UNROLL
      for (int query = 0; query < segment.rows; ++query) {
        const float logit = scale * sum_heads(problem, storage, keys, query);
        const OutputRow& row = storage.rows[query];
        const int key = first_key + own_key;
        problem.out_bytes == 4 ? row.store<float>(key, logit) : row.store<Bf16Bits>(key, logit);
      }
    }
  }
  clean(problem, warp * gridDim.x + blockIdx.x, kWarps * gridDim.x);
  __syncthreads();  // the block's logits are written
  Audit(problem, AuditingWarp{problem, [] {}}, warp, kWarps).run(blockIdx.x, gridDim.x);
}

}  // namespace attngen::indexer::portable
