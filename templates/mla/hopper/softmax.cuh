// The warpgroup that keeps the queries in registers, and turns each step's keys into weights.
#pragma once

#include "device/products.cuh"
#include "mla/epilogue.cuh"
#include "mla/hopper/storage.cuh"

namespace attngen::mla::hopper {

template <class Config>
class SoftmaxWarpgroup {
 public:
  DEVICE SoftmaxWarpgroup(const Params& params, Storage<Config>& storage)
      : params_(params), storage_(storage) {}

  DEVICE void run() {
    const BlockWork& work = storage_.work;
    NO_UNROLL
    for (int unit = work.first_unit;; unit += work.unit_step) {
      unit = ptx::uniform(work.seek(params_.problem, unit));
      if (unit >= ptx::uniform(work.end_unit)) return;
      attend(unit);
    }
  }

 private:
  using Shared = Storage<Config>;
  using Stage = typename Shared::Stage;
  // wgmma takes no operand from the first 24 registers or the last two, so 31 slices of Q fit.
  static constexpr int kSlices = (Config::kLatentDim + Config::kRopeDim) / kSliceChannels;
  static constexpr int kHeldSlices = lesser(kSlices, 31);
  static_assert(kSlices - kHeldSlices <= sizeof(Shared::spare_queries) / sizeof(QuerySlice));
  // A use is published once the next one's S = Q Kᵀ is issued, so that its O += P V runs during that step's
  // softmax. But FP8 keys are only marked as full once that O += P V is issued, so there it must go first.
  static constexpr bool kPublishesEarly = Config::kKvDtype != KvDtype::same;

  struct SpareQueries {
    const QuerySlice* slices;
    DEVICE uint64_t operator[](int slice) const { return slices[slice].descriptor(); }
  };
  using Queries = uint32_t[kHeldSlices][4];
  using AllQueries = warpgroup::PartlyHeld<kHeldSlices, SpareQueries>;
  using Keys = warpgroup::Operand<SwizzledTile<kStepKeys, kSlices * kSliceChannels>>;
  using Scores = float[kStepKeys / 2];
  using Softmax = OnlineSoftmax<Config::kDtype>;

  // Both counts start at the step's first key.
  struct StepKeys {
    bool came_by_tma;
    int visible;   // to the tile's first row
    int required;  // to be present
  };

  DEVICE Thread thread() const { return Thread(use_); }
  DEVICE int row(int half) const { return thread().first_row + fragment::row(thread().lane, half); }
  // Where this lane points ldmatrix and stmatrix, for the first 16 channels of the warp's rows.
  DEVICE uint32_t matrix_offset() const {
    return Stage::offset(thread().first_row + thread().lane % 16, thread().lane / 16);
  }
  DEVICE static void sync() { ptx::named_barrier_sync(Shared::kSoftmaxBarrier, kWarpgroupThreads); }
  DEVICE uint32_t stage() const { return Shared::stage(use_); }
  DEVICE uint32_t stage_address() const { return ptx::shared_address(&storage_.stages[stage()]); }
  DEVICE void publish(uint32_t use) { storage_.weights_ready[Shared::stage(use)].arrive_as_warp(); }

  DEVICE void attend(int unit) {
    const Problem& problem = params_.problem;
    const BlockWork& work = storage_.work;
    const Segment segment = work.segment(problem, params_.schedule, unit);
    const int slot = ptx::uniform(segment.slot);
    const int visible =
        ptx::uniform(problem.visible_keys(problem.query(segment.request, work.first_row), segment.keys));
    int steps_left = ptx::uniform(segment.end - segment.begin);
    const RequiredKeys all = problem.required_keys(segment.keys);
    const RequiredKeys required{ptx::uniform(all.first_end),
                                kHasV4Options ? ptx::uniform(all.extra_begin) : 0,
                                kHasV4Options ? ptx::uniform(all.extra_end) : 0};
    int index = ptx::uniform(segment.begin);
    bool is_bad = starts_bad<Config>(problem, segment.keys);
    const float to_log2 = scores_to_log2<Config>(problem);

    Queries queries;
    load_queries(queries);
    Softmax softmax;
    NO_UNROLL
    do {
      const bool came_by_tma = params_.tiled && visible >= (index + 1) * kStepKeys;
      step(queries, softmax, to_log2,
           {came_by_tma, visible - index * kStepKeys, required.from(index * kStepKeys)}, is_bad);
      ++index;
    } while (--steps_left > 0);
    finish(softmax, unit, slot, is_bad);
  }

  DEVICE void step(const Queries& queries, Softmax& softmax, float to_log2, StepKeys bounds, bool& is_bad) {
    ++use_;
    // S = Q Kᵀ
    Scores scores;
    const Keys keys(stage_address());
    if (kPublishesEarly) publish(use_ - 1);
    storage_.pipeline.wait_full(use_);
    if (!bounds.came_by_tma) ptx::fence_async_proxy();  // for the loader, whose copies arrive by themselves
    warpgroup::mma_ABt<Config::kDtype>(scores, AllQueries{queries, {storage_.spare_queries}}, keys);
    if (!kPublishesEarly) publish(use_ - 1);
    warpgroup::mma_wait(scores);

    // S = tanh(S scale / softcap), and -inf for the keys that a row does not see
    cap_and_mask(scores, bounds.visible, bounds.required, is_bad);

    // P = 2^(to_log2 * S - max). The output warpgroups get P, and the factors 2^(old max - new max).
    float factors[] = {1, 1, 1, 1};
    if (softmax.update(scores, to_log2)) softmax.rescale(factors);
    storage_.factors[stage()][thread().quad] = {factors[0], factors[2]};
    store_weights(scores);
  }

  DEVICE void load_queries(Queries& queries) {
    storage_.pipeline.wait_full(use_);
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
    if (thread().index == 0) storage_.contents[stage()].ends = Contents::kQueries;
    ptx::fence_async_proxy();
    sync();
  }

  // They share a branch, so that a plain step passes both at once.
  DEVICE void cap_and_mask(Scores& scores, int first_visible, int required, bool& is_bad) const {
    const uint2 present = ptx::load_shared_pair(ptx::shared_address(storage_.present[stage()]));
    if (first_visible >= params_.plain_keys && (present.x & present.y) == ~0u) return;
    cap_scores<Config>(params_.problem, scores);
    is_bad |= lacks_keys(present.x, required) | lacks_keys(present.y, required - 32);
    const Divisor& heads = params_.problem.heads;
    const int first_head = heads.remainder(storage_.work.first_row);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int visible = first_visible + heads.quotient(first_head + row(half));
      mask_keys(scores, thread().lane, half, present.x, visible);
      mask_keys(scores + 16, thread().lane, half, present.y, visible - 32);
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
    if (thread().index == 0) storage_.contents[stage()].ends = Contents::kStep;
    ptx::fence_async_proxy();
  }

  // The factors of the epilogue go where the next use's would, which is one of queries.
  DEVICE void finish(const Softmax& softmax, int unit, int slot, bool is_bad) {
    const float2 factors = end_rows<Config>(params_, unit, slot, storage_.work.first_row + thread().first_row,
                                            thread().lane, softmax, is_bad, thread().lane % 4 == 0);
    storage_.pipeline.wait_empty(use_ + 1);
    storage_.factors[Shared::stage(use_ + 1)][thread().quad] = factors;
    if (thread().index == 0) storage_.contents[stage()] = {unit, slot};
    publish(use_++);
  }

  const Params& params_;
  Shared& storage_;
  uint32_t use_ = 0;
};

}  // namespace attngen::mla::hopper
