// Fills one side of the stages with the block's queries and keys, an item at a time.
#pragma once

#include "mla/gather.cuh"
#include "mla/hopper/storage.cuh"

namespace attngen::mla::hopper {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage<Config>& storage, int side)
      : params_(params),
        storage_(storage),
        side_(side),
        request_(ptx::uniform(storage.share.first_request - storage.share.request_step)) {}

  // How many items have been started.
  DEVICE uint32_t turn() const { return turn_; }

  // What `advance` needs from memory.
  DEVICE int look_ahead() const {
    return step_ < end_ ? params_.problem.look_up(request_, keys_, key()) : -1;
  }

  // Starts the next item, if there is one. FP8 keys are only full after the next call.
  DEVICE void advance(int looked_up) {
    const bool had_narrow_keys = has_narrow_keys_;
    const float their_scale = scale_;
    const uint32_t their_turn = turn_ - 1;
    has_narrow_keys_ = false;
    if (step_ < end_) {
      start_keys(looked_up);
    } else {
      start_queries();
    }
    if constexpr (kWidens) {
      ptx::commit_copies();
      if (!had_narrow_keys) return;
      ptx::wait_for_copies<1>();
      gather().widen(stage(their_turn), their_scale);
      arrive_as_warp(pipeline().full(their_turn));
    }
  }

 private:
  using Shared = Storage<Config>;
  using WarpGather = Gather<Config, typename Shared::Stage, kWarpRows, Shared::kSideSlabs>;
  static constexpr bool kWidens = Config::kKvDtype != KvDtype::same;

  DEVICE WarpGather gather() const {
    const Thread thread(turn_);
    return {thread.lane, int(thread.first_row), side_ * Shared::kSideSlabs, side_ == kRight};
  }
  DEVICE auto& pipeline() const { return storage_.sides[side_]; }
  DEVICE auto& stage(uint32_t turn) const { return storage_.stages[Shared::stage(turn)]; }
  DEVICE int key() const { return step_ * kStepKeys + gather().row(); }

  DEVICE void start_queries() {
    const Problem& problem = params_.problem;
    const Share& share = storage_.share;
    request_ = ptx::uniform(share.seek(problem, request_ + share.request_step));
    if (request_ >= ptx::uniform(share.end_request)) return;
    const Query query = problem.query(request_, share.first_row + gather().row());
    const char* address = query.exists() ? query.in(problem.q[gather().part()]) : nullptr;
    pipeline().wait_empty(turn_);
    gather().template start<KvDtype::same>(
        stage(turn_), address, params_.tune[3] == 4 ? ptx::Eviction::normal : ptx::Eviction::first);
    publish_copies();
    ++turn_;
    const Segment segment = share.segment(problem, params_.schedule, request_);
    keys_ = {ptx::uniform(segment.keys.first), ptx::uniform(segment.keys.extra)};
    step_ = ptx::uniform(segment.begin);
    end_ = ptx::uniform(segment.end);
    const int ahead = step_ * kStepKeys + 32 * (side_ * kWarpgroupThreads + Thread(turn_).index);
    if (const int32_t* entries = problem.entry(request_, keys_, ahead)) ptx::prefetch_to_l2(entries);
  }

  DEVICE void start_keys(int looked_up) {
    // TMA would also bring what lies past the last key, so a step that is not whole is gathered.
    if (!kWidens && params_.tiled && (step_ + 1) * kStepKeys <= keys_.first) {
      start_tile(ptx::uniform(looked_up));
    } else {
      const char* address = params_.problem.key_address(keys_, key(), looked_up, gather().part());
      if constexpr (kWidens) scale_ = gather().read_scale(address);
      pipeline().wait_empty(turn_);
      gather().template start<Config::kKvDtype>(stage(turn_), address, eviction_of(params_.reuse));
      note_present(WarpGather::present(address));
      has_narrow_keys_ = kWidens;
      if constexpr (!kWidens) publish_copies();
    }
    ++turn_;
    ++step_;
  }

  // Each warp asks for one slab.
  DEVICE void start_tile(int page) {
    const int warp = ptx::uniform(Thread(turn_).warp), slab = side_ * Shared::kSideSlabs + warp;
    const bool latent = warp < Shared::kSideSlabs && slab < Shared::kLatentSlabs;
    const bool rope = Config::kRopeDim && side_ == kRight && warp == kWarps - 1;
    const int offset = params_.problem.pools[0].page_size.remainder(step_ * kStepKeys);
    const uint32_t start = ptx::shared_address(&stage(turn_));
    const ptx::Eviction eviction = eviction_of(params_.reuse);
    ptx::Mbarrier& full = pipeline().full(turn_);
    pipeline().wait_empty(turn_);
    note_present(0xffff);
    __syncwarp();
    if (!ptx::elect_one()) return;
    full.arrive_expecting((latent + rope) * Shared::Stage::kSlabBytes);
    if (latent) {
      ptx::tma_load(start + slab * Shared::Stage::kSlabBytes, params_.maps[kLatent],
                    {slab * kSlabChannels, offset, page}, full, eviction);
    }
    if (rope)
      ptx::tma_load(start + Shared::kWeightsOffset, params_.maps[kRope], {0, offset, page}, full, eviction);
  }

  DEVICE void note_present(uint32_t bits) const {
    if (side_ == kLeft && ptx::lane() == 0) storage_.present[Shared::stage(turn_)][Thread(turn_).warp] = bits;
  }

  DEVICE void publish_copies() const {
    ptx::hold_for_copies(pipeline().full(turn_));
    arrive_as_warp(pipeline().full(turn_));
  }

  const Params& params_;
  Shared& storage_;
  int side_;
  uint32_t turn_ = 0;
  int request_, step_ = 0, end_ = 0;
  KeyCounts keys_{};
  bool has_narrow_keys_ = false;
  float scale_ = 0;
};

}  // namespace attngen::mla::hopper
