// Fills the stages with the block's queries and keys. Each warp of the output warpgroups takes eight rows.
#pragma once

#include "device/ptx/tma.cuh"
#include "mla/gather.cuh"
#include "mla/hopper/storage.cuh"
#include "mla/key_cursor.h"
#include "mla/params.h"

namespace attngen::mla::hopper {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage<Config>& storage, int warp)
      : params_(params),
        storage_(storage),
        warp_(warp),
        unit_(ptx::uniform(storage.work.first_unit - storage.work.unit_step)) {}

  // How many uses have been started.
  DEVICE uint32_t uses() const { return use_; }

  // What `advance` needs from memory.
  DEVICE int look_ahead() const { return steps_left_ ? keys_.look_up(params_.problem, gather().row()) : -1; }

  // Starts the next use, if there is one. FP8 keys are widened by the next call.
  DEVICE void advance(int looked_up) {
    const bool had_keys = has_keys_, was_fp4 = is_fp4_;
    const uint32_t their_use = use_ - 1;
    has_keys_ = steps_left_ > 0;
    if (has_keys_) {
      start_keys(looked_up);
    } else {
      start_queries();
    }
    if constexpr (kWidens) {
      ptx::commit_copies();
      has_widened_ = had_keys;
      if (!had_keys) return;
      ptx::wait_for_copies<1>();
      gather().widen(stage(their_use), was_fp4);
    }
  }

  // For widened keys. Any earlier, their S = Q Kᵀ would delay the previous step's O += P V.
  DEVICE void mark_full(uint32_t use) const {
    if (kWidens && has_widened_) storage_.pipeline.full(use).arrive_as_warp();
  }

 private:
  using Shared = Storage<Config>;
  using WarpGather = Gather<Config, typename Shared::Stage, kStepKeys / kLoadingWarps>;
  static constexpr bool kWidens = Config::kKvDtype != KvDtype::same;

  DEVICE WarpGather gather() const { return {uint32_t(warp_), Thread(use_).lane}; }
  DEVICE auto& stage(uint32_t use) const { return storage_.stages[Shared::stage(use)]; }

  template <KvDtype kFormat>
  DEVICE void start_rows(const char* address) const {
    const auto sources = gather().sources(address);
    const uint32_t present = WarpGather::present(address);
    storage_.pipeline.wait_empty(use_);
    storage_.present[Shared::stage(use_)][warp_] = present;
    gather().template start<kFormat>(stage(use_), sources, is_fp4_);
    if constexpr (kFormat == KvDtype::same) {
      storage_.pipeline.full(use_).hold_for_copies();
      storage_.pipeline.full(use_).arrive_as_warp();
    }
  }

  DEVICE void start_queries() {
    const Problem& problem = params_.problem;
    const BlockWork& work = storage_.work;
    unit_ = ptx::uniform(work.seek(problem, unit_ + work.unit_step));
    if (unit_ >= ptx::uniform(work.end_unit)) return;
    const Segment segment = work.segment(problem, params_.schedule, unit_);
    const KeyCounts counts{ptx::uniform(segment.keys.first), ptx::uniform(segment.keys.extra)};
    keys_ = KeyCursor::at(problem, ptx::uniform(segment.request), counts,
                          ptx::uniform(segment.begin) * kStepKeys);
    steps_left_ = ptx::uniform(segment.end - segment.begin);
    const int ahead = 32 * (32 * warp_ + Thread(use_).lane);  // a list's entries fill a line for each 32
    if (keys_.has(ahead)) ptx::prefetch_to_l2(keys_.entry(problem, ahead));

    const Query query = problem.unit_query(unit_, work.first_row + gather().row());
    start_rows<KvDtype::same>(query.exists() ? query.in(problem.q[gather().part()]) : nullptr);
    ++use_;
  }

  DEVICE void start_keys(int looked_up) {
    const Problem& problem = params_.problem;
    // TMA would also bring what lies past the last key, so a step that is not whole is gathered.
    if (!kWidens && params_.tiled && keys_.has(kStepKeys - 1)) {
      const int page = ptx::uniform(looked_up);
      start_tma(problem.pools[0].has_page(page) ? page : -1);
    } else {
      if (Config::kKvDtype == KvDtype::packed_v41) is_fp4_ = ptx::uniform(problem.pools[keys_.pool].is_fp4);
      start_rows<Config::kKvDtype>(keys_.address(problem, gather().row(), looked_up, gather().part()));
    }
    keys_.advance(problem, unit_, kStepKeys);
    --steps_left_;
    ++use_;
  }

  // Each warp asks for one slab. Page -1 arrives as zeros.
  DEVICE void start_tma(int page) const {
    constexpr int kSlabBytes = Shared::Stage::kSlabBytes;
    const bool latent = warp_ < Shared::kLatentSlabs, rope = Config::kRopeDim && warp_ == kLoadingWarps - 1;
    const int offset = params_.problem.pools[0].page_size.remainder(keys_.position);
    const uint32_t start = ptx::shared_address(&stage(use_));
    const bool is_read_again = params_.tiles > 1 || params_.problem.is_pack(unit_);
    const ptx::Eviction eviction = is_read_again ? ptx::Eviction::normal : ptx::Eviction::first;
    ptx::Mbarrier& full = storage_.pipeline.full(use_);
    storage_.pipeline.wait_empty(use_);
    if (!ptx::elect_one()) return;
    storage_.present[Shared::stage(use_)][warp_] = page < 0 ? 0 : 0xff;
    full.arrive_expecting((latent + rope) * kSlabBytes);
    if (latent) {
      ptx::tma_load(start + warp_ * kSlabBytes, params_.maps[kLatent], {warp_ * kSlabChannels, offset, page},
                    full, eviction);
    }
    if (rope)
      ptx::tma_load(start + Shared::kWeightsOffset, params_.maps[kRope], {0, offset, page}, full, eviction);
  }

  const Params& params_;
  Shared& storage_;
  int warp_;
  uint32_t use_ = 0;
  int unit_, steps_left_ = 0;
  KeyCursor keys_{};
  bool has_keys_ = false, has_widened_ = false;  // of the use that was started last, and the one before
  int is_fp4_ = false;  // of the keys that were started last; a bool would not stay in a uniform register
};

}  // namespace attngen::mla::hopper
