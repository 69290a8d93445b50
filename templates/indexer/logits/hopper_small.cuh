// Small paged calls in FP8 on Hopper, whose time is that of their chain of dependent reads. A block knows its
// sequence and its steps from its index, so it reads lengths, pages and queries at once, and then all its
// keys.
//
// The four warpgroups each fetch one thing, and then take the steps in turn.
#pragma once

#include "device/products.cuh"
#include "device/ptx/tma.cuh"
#include "indexer/logits/audit.h"
#include "indexer/logits/hopper_scores.cuh"

namespace attngen::indexer::hopper::small {

using namespace indexer::small;

constexpr int kWarpgroups = kThreads / kPanelThreads;
constexpr int kPanelBarrier = 1;  // named

using Queries = Fp8Queries<kUsualChannels>;
using Keys = SwizzledTile<kStepKeys, kUsualChannels / 2>;

struct Storage {
  Queries queries;
  Keys keys[kSteps];
  float key_scales[kSteps][kStepKeys];
  float weights[kPanelColumns];
  ptx::Mbarrier landed[kSteps];  // a step's bytes. Each is used once
};
static_assert(sizeof(Storage) <= kSharedBytes && kSteps <= 32);

class Block {
 public:
  DEVICE explicit Block(const Params& params)
      : params_(params),
        problem_(params.problem),
        sequence_(params.blocks_each.quotient(blockIdx.x)),
        first_row_(sequence_ * problem_.queries.next_n.value),
        first_key_(params.blocks_each.remainder(blockIdx.x) * kStepKeys) {}

  DEVICE void run() {
    const int warp = ptx::uniform(threadIdx.x / 32), warpgroup = warp / 4;
    bool is_bad = false;
    if (warp == 0) {
      load_keys();
    } else if (warpgroup == 1) {
      load_panel();
    } else if (warpgroup == 2) {
      const AuditingWarp auditor{problem_, [] {}};
      is_bad = Audit(problem_, auditor, warp % 4, 4).has_bad_paging(first_row_, first_row_);
    }
    const OutputRow row = own_row();
    const int end = longest(row);
    is_bad = __syncthreads_or(is_bad);

    NO_UNROLL
    for (int step = warpgroup; step < kSteps && key_of(step) < end; step += kWarpgroups)
      take_step(step, row, is_bad);
    clean(problem_, (kThreads / 32 - 1 - warp) * gridDim.x + blockIdx.x, kThreads / 32 * gridDim.x);
  }

 private:
  // A sequence's steps are dealt to its blocks, which is even at any length.
  DEVICE int key_of(int step) const { return first_key_ + step * params_.blocks_each.value * kStepKeys; }

  DEVICE static int first_column() { return ptx::lane() % 4 * kLaneColumns; }

  DEVICE OutputRow own_row() const {
    const int query = first_column() >> problem_.head_bits;
    return query < problem_.queries.next_n.value ? OutputRow::of(problem_, first_row_ + query) : OutputRow{};
  }
  DEVICE static int longest(const OutputRow& row) { return __reduce_max_sync(ptx::kAllLanes, row.keys.end); }

  // A lane takes a step. A slot that does not exist is out of bounds, where the copy engine reads zeros.
  DEVICE void load_keys() const {
    const PageMap& map = problem_.page_map;
    const int key = lesser(key_of(ptx::lane()), problem_.key_count - 1);
    const int entry =
        map.table.at(sequence_, map.page_size.quotient(key));  // before it is known to be in use
    if (ptx::elect_one()) {
      ptx::prefetch_tensor_map(params_.keys);
      ptx::prefetch_tensor_map(params_.scales);
      UNROLL
      for (int i = 0; i < kSteps; ++i) storage_.landed[i].init(1);
      ptx::fence_barrier_init();
    }
    __syncwarp();
    const int end = longest(own_row());
    const Slot own = map.in_page(entry, map.page_size.remainder(key));
    NO_UNROLL
    for (int i = 0; i < kSteps && key_of(i) < end; ++i) {
      const int page = ptx::broadcast(own.page, i), offset = ptx::broadcast(own.offset, i);
      if (ptx::elect_one()) {
        ptx::Mbarrier& landed = storage_.landed[i];
        landed.arrive_expecting(sizeof storage_.keys[0] + sizeof storage_.key_scales[0]);
        ptx::tma_load(ptx::shared_address(&storage_.keys[i]), params_.keys, {0, offset, page}, landed,
                      ptx::Eviction::first);
        ptx::tma_load(ptx::shared_address(storage_.key_scales[i]), params_.scales, {offset, page}, landed,
                      ptx::Eviction::first);
      }
    }
  }

  DEVICE void load_panel() const {
    const Panel<ColumnOrder::by_lane> panel(problem_, {first_row_, problem_.queries.next_n.value}, 0);
    panel.copy(storage_.queries);
    const Weight weight = panel.weight();
    storage_.weights[threadIdx.x % kPanelThreads] = weight.value;
    ptx::wait_for_copies<0>();
    if (ptx::named_barrier_any(kPanelBarrier, kPanelThreads, weight.has_negative_scale))
      panel.apply_signs(storage_.queries);
    ptx::fence_async_proxy();
  }

  DEVICE void take_step(int step, const OutputRow& row, bool is_bad) const {
    float weights[kLaneColumns];
    UNROLL
    for (int i = 0; i < kLaneColumns; ++i) weights[i] = storage_.weights[first_column() + i];

    // S = K Qᵀ, with a row for each key and a column for each query and head
    Scores scores;
    storage_.landed[step].wait(0);
    warpgroup::mma_ABt<Dtype::fp8>(scores,
                                   warpgroup::Operand<Keys>(ptx::shared_address(&storage_.keys[step])),
                                   warpgroup::Operand<Queries>(ptx::shared_address(&storage_.queries)));
    const float* scales = storage_.key_scales[step];
    const float own_scale = is_bad ? NAN : scales[own_key()],
                other_scale = is_bad ? NAN : scales[own_key() ^ 8];
    const bool has_signs = __any_sync(ptx::kAllLanes, own_scale < 0);
    warpgroup::mma_wait(scores);
    if (has_signs) apply_signs(scores, own_scale);

    const Sums sums = sum_heads(scores, weights);
    const int key = key_of(step) + own_key();
    if (problem_.out_bytes == 4) {
      store<float>(row, key, sums, own_scale, other_scale);
    } else {
      store<Bf16Bits>(row, key, sums, own_scale, other_scale);
    }
  }

  template <class Logit, class... Arguments>
  DEVICE void store(const Arguments&... arguments) const {
    problem_.panel_rows() == 2 ? store_logits<2, Logit>(arguments...) : store_logits<4, Logit>(arguments...);
  }

  const Params& params_;
  const Problem& problem_;
  Storage& storage_ = ptx::shared_storage<Storage>();
  const int sequence_, first_row_, first_key_;
};

}  // namespace attngen::indexer::hopper::small
