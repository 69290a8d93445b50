// The warpgroup that multiplies the queries by the keys and takes the softmax.
#pragma once

#include "device/products.cuh"
#include "device/ptx/mma.cuh"
#include "mla/hopper/storage.cuh"
#include "mla/rows.cuh"

namespace attngen::mla::hopper {

template <class Config>
class Scorer {
 public:
  DEVICE Scorer(const Params& params, Storage<Config>& storage) : params_(params), storage_(storage) {}

  DEVICE void run() {
    const Share& share = storage_.share;
    NO_UNROLL
    for (int request = share.first_request;; request += share.request_step) {
      request = ptx::uniform(share.seek(params_.problem, request));
      if (request >= ptx::uniform(share.end_request)) return;
      attend(request);
    }
  }

 private:
  using Shared = Storage<Config>;
  using Stage = typename Shared::Stage;
  // Slices of 16 channels. wgmma takes no operand from the first 24 registers or the last two, so 31 fit.
  static constexpr int kSlices = (Config::kLatentDim + Config::kRopeDim) / 16,
                       kHeldSlices = lesser(kSlices, 31);
  static_assert(kSlices - kHeldSlices <= sizeof(Shared::spare_queries) / sizeof(QuerySlice));
  using Queries = uint32_t[kHeldSlices][4];
  struct SpareQueries {
    const QuerySlice* slices;
    DEVICE uint64_t operator[](int slice) const { return slices[slice].descriptor(); }
  };
  using Scores = float[kStepKeys / 2];

  DEVICE Thread thread() const { return Thread(turn_); }
  DEVICE int row(int half) const { return thread().first_row + fragment::row(thread().lane, half); }
  // Where this lane points ldmatrix and stmatrix, for the first 16 channels of the warp's rows.
  DEVICE uint32_t matrix_offset() const {
    return Stage::offset(thread().first_row + thread().lane % 16, thread().lane / 16);
  }
  DEVICE static void sync() { ptx::named_barrier_sync(1, kWarpgroupThreads); }
  DEVICE uint32_t stage() const { return Shared::stage(turn_); }
  DEVICE uint32_t stage_address() const { return ptx::shared_address(&storage_.stages[stage()]); }
  DEVICE void hand_over(uint32_t turn) { storage_.weighed[Shared::stage(turn)].arrive_as_warp(); }

  DEVICE void attend(int request) {
    const Problem& problem = params_.problem;
    const Share& share = storage_.share;
    const Segment segment = share.segment(problem, params_.schedule, request);
    const int slot = ptx::uniform(segment.slot);
    const int horizon = ptx::uniform(problem.horizon(problem.query(request, share.first_row), segment.keys));
    const int end = ptx::uniform(segment.end);
    const int required = ptx::uniform(problem.required_keys(segment.keys));
    int step = ptx::uniform(segment.begin);
    bool is_bad = starts_bad<Config>(problem, segment.keys);
    const float to_log2 = scores_to_log2<Config>(problem);

    Queries queries;
    take_queries(queries);
    OnlineSoftmax<Config::kDtype> softmax;
    NO_UNROLL
    do {
      ++turn_;
      Scores scores;
      multiply(scores, queries, params_.tiled && horizon >= (step + 1) * kStepKeys);
      hide(scores, horizon - step * kStepKeys, required - step * kStepKeys, is_bad);
      float shrink[] = {1, 1, 1, 1};
      if (softmax.update(scores, to_log2)) softmax.rescale(shrink);
      storage_.factors[stage()][thread().quad] = {shrink[0], shrink[2]};
      store_weights(scores);
    } while (++step < end);
    finish(softmax, request, slot, is_bad);
  }

  DEVICE void take_queries(Queries& queries) {
    storage_.pipeline.wait_full(turn_);
    const uint32_t offset = matrix_offset();
    UNROLL
    for (int slice = kHeldSlices; slice < kSlices; ++slice) {
      uint32_t spare[4];
      ptx::load_matrices(spare, stage_address() + Stage::advance(offset, 0, 2 * slice));
      auto& eight_rows =
          storage_.spare_queries[slice - kHeldSlices].chunks[thread().warp * 2 + thread().lane / 8 % 2];
      ptx::store_matrices(ptx::shared_address(&eight_rows[thread().lane / 16][thread().lane % 8]), spare);
    }
    UNROLL
    for (int slice = 0; slice < kHeldSlices; ++slice) {
      ptx::load_matrices(queries[slice], stage_address() + Stage::advance(offset, 0, 2 * slice));
    }
    if (thread().index == 0) storage_.items[stage()].ends = Item::kQueries;
    ptx::fence_async_proxy();
    sync();
  }

  // The item before is handed over after this one's product is issued, so that its product with the values
  // runs during this step's softmax. FP8 keys are only released once that product is issued, so there it must
  // go first.
  static constexpr bool kHandsOverEarly = Config::kKvDtype != KvDtype::same;

  DEVICE void multiply(Scores& scores, const Queries& queries, bool came_by_tma) {
    const warpgroup::Operand<SwizzledTile<kStepKeys, kSlices * kSliceChannels>> keys(stage_address());
    if (kHandsOverEarly) hand_over(turn_ - 1);
    storage_.pipeline.wait_full(turn_);
    if (!came_by_tma) ptx::fence_async_proxy();  // for the loader, whose copies arrive by themselves
    warpgroup::mma_ABt<Config::kDtype>(
        scores, warpgroup::PartlyHeld<kHeldSlices, SpareQueries>{queries, {storage_.spare_queries}}, keys);
    if (!kHandsOverEarly) hand_over(turn_ - 1);
    warpgroup::mma_wait(scores);
  }

  // `first_horizon` is that of the tile's first row. It and `required` count from the step's first key.
  DEVICE void hide(Scores& scores, int first_horizon, int required, bool& is_bad) const {
    const uint2 present = ptx::load_shared_pair(ptx::shared_address(storage_.present[stage()]));
    if (first_horizon >= kStepKeys && (present.x & present.y) == ~0u) return;
    is_bad |= lacks_keys(present.x, required) | lacks_keys(present.y, required - 32);
    const Divisor& heads = params_.problem.heads;
    const int first_head = heads.remainder(storage_.share.first_row);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int horizon = first_horizon + heads.quotient(first_head + row(half));
      hide_keys(scores, thread().lane, half, present.x, horizon);
      hide_keys(scores + 16, thread().lane, half, present.y, horizon - 32);
    }
  }

  DEVICE void store_weights(const Scores& weights) const {
    uint32_t operands[kStepKeys / 16][4];
    pack_weights<Config::kDtype>(operands, weights);
    sync();  // all warps have read the RoPE channels that the weights replace
    UNROLL
    for (int i = 0; i < kStepKeys / 16; ++i) {
      ptx::store_matrices(
          stage_address() + Shared::kWeightsOffset + Stage::advance(matrix_offset(), 0, 2 * i), operands[i]);
    }
    if (thread().index == 0) storage_.items[stage()].ends = Item::kStep;
    ptx::fence_async_proxy();
  }

  DEVICE void finish(const OnlineSoftmax<Config::kDtype>& softmax, int request, int slot, bool is_bad) {
    const float2 factors =
        end_rows<Config>(params_, request, slot, storage_.share.first_row + thread().first_row, thread().lane,
                         softmax, is_bad, thread().lane % 4 == 0);
    storage_.pipeline.wait_empty(turn_ + 1);
    storage_.factors[Shared::stage(turn_ + 1)][thread().quad] = factors;
    if (thread().index == 0) storage_.items[stage()] = {request, slot};
    hand_over(turn_++);
  }

  const Params& params_;
  Shared& storage_;
  uint32_t turn_ = 0;
};

}  // namespace attngen::mla::hopper
