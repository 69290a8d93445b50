// Logits over the blocks of keys that each query lists. No two queries share a load, so memory sets the pace,
// and both back ends use mma.sync. A block has one query, and each warp takes runs of 32 octets: eight
// neighbouring keys.
#pragma once

#include "indexer/logits/audit.h"
#include "indexer/logits/warp_scores.cuh"

namespace attngen::indexer::listed {

struct Storage {
  WideQueries queries;
  float weights[kPanelColumns];
};
static_assert(sizeof(Storage) <= kSharedBytes && kThreads == kPanelThreads);

struct Octet {
  Slot first;
  int keys;  // that the query sees

  DEVICE static Octet at(const Problem& problem, int row, int column) {
    if (column >= problem.columns) return {};
    const Divisor& size = problem.block_size;
    const Range range = problem.is_paged() ? problem.keys_of(row) : problem.whole_range_of(row);
    const int block = problem.blocks.at(row, size.quotient(column));
    const int64_t key = range.start + int64_t{block} * size.value + size.remainder(column);
    if (block < 0 || key >= range.end) return {};
    return {problem.slot_of(row, int(key)), lesser(range.end - int(key), kOctetKeys)};
  }

  // The slot of this lane's key in the octet of that lane.
  DEVICE Slot slot_in(int source) const {
    const int key = ptx::lane() / 4, page = ptx::broadcast(first.page, source);
    return {key < ptx::broadcast(keys, source) ? page : Slot::kNoPage,
            ptx::broadcast(first.offset, source) + key};
  }
};

template <IndexFormat kFormat>
DEVICE void score_run(const Problem& problem, const Storage& storage, int row, int first_column,
                      const Octet& own, bool is_bad) {
  constexpr int kStepOctets = kWarpKeys / kOctetKeys;
  const auto load = [&](int first) {
    return StoredKeys<kFormat>(problem, [&](int index) { return own.slot_in(first + index); });
  };
  const OutputRow out{problem.out + row * problem.out_stride, {0, problem.columns}};
  StoredKeys<kFormat> stored = load(0);
  NO_UNROLL
  for (int first = 0; first < 32; first += kStepOctets) {
    KeyFragments keys[2];
    stored.widen(keys, problem.dim);
    const float scale = is_bad ? NAN : stored.scale();
    if (first + kStepOctets < 32) stored = load(first + kStepOctets);  // in flight during the products
    const bool is_seen = ptx::lane() / 4 < ptx::broadcast(own.keys, first + ptx::lane() % 4);
    const float sum = __any_sync(ptx::kAllLanes, is_seen)
                          ? sum_heads(problem, &storage.queries, storage.weights, keys, 0)
                          : 0;
    out.store(problem, first_column + first * kOctetKeys + key_of_lane(), is_seen ? scale * sum : -INFINITY);
  }
}

template <IndexFormat kFormat>
DEVICE void run(const Params& params) {
  const Problem& problem = params.problem;
  auto& storage = ptx::shared_storage<Storage>();
  const int warp = threadIdx.x / 32, row = params.blocks_each.quotient(blockIdx.x);
  const int stride = params.blocks_each.value * kBlockColumns;
  int column = params.blocks_each.remainder(blockIdx.x) * kBlockColumns + warp * kRunColumns;
  Octet next = Octet::at(problem, row, column + ptx::lane() * kOctetKeys);

  const Panel<ColumnOrder::plain> panel(problem, {row, 1}, 0);
  const float weight = panel.weight().value;
  panel.widen<kFormat>(storage.queries);
  storage.weights[threadIdx.x] = weight;
  const Audit audit(problem, AuditingWarp{problem, [] {}}, warp, kThreads / 32);
  const bool is_bad = __syncthreads_or(problem.is_paged() && audit.has_bad_paging(row, row));

  NO_UNROLL
  for (; column < problem.columns; column += stride) {
    const Octet own = next;
    next = Octet::at(problem, row, column + stride + ptx::lane() * kOctetKeys);
    score_run<kFormat>(problem, storage, row, column, own, is_bad);
  }
}

}  // namespace attngen::indexer::listed
