// A consumer warpgroup has 64 of the held rows. The two take turns at the tensor cores, so that one's P and
// dS are computed during the other's products.
#pragma once

#include "attention/backward/hopper/storage.cuh"
#include "attention/backward/hopper/transposed_operand.cuh"
#include "attention/backward/results.cuh"
#include "attention/backward/scores.cuh"

namespace attngen::backward::hopper {

template <class Config>
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage<Config>& storage, int index)
      : params_(params), storage_(storage), index_(index) {}

  DEVICE void run() {
    if (index_ == kConsumers - 1) pass_turn();
    for (;; ++item_use_) {
      storage_.item_pipeline.wait_full(item_use_);
      const Item& item = storage_.item(item_use_);
      if (ptx::uniform(item.steps) == 0) return;
      sweep(item);
      __syncwarp();
      release(storage_.item_pipeline, item_use_);
    }
  }

 private:
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kWidth = Config::kWidth;
  using Shared = Storage<Config>;
  using Packed = uint32_t[kWidth / 16][4];

  struct Sums {
    float qk[Config::kDimQk / 2] = {};  // dK, or dQ
    float values[Config::kDimV / 2] = {};
  };

  DEVICE void sweep(const Item& item) {
    Sums sums;
    const RowStatistics<kWidth> of_rows(params_, item, Config::kHoldsKeys ? Config::kHeld : first_row(),
                                        Config::Spec::rows);
    storage_.held_pipeline.wait_full(item_use_);
    NO_UNROLL
    for (bool is_last = false; !is_last; ++step_use_) is_last = take_step(item, sums, of_rows);
    release(storage_.held_pipeline, item_use_);

    const ResultWriter<Config> writer(params_, item, first_row() + varying_zero(step_use_));
    if constexpr (Config::kSumsValues) writer.write_values(sums.values);
    if constexpr (Config::kNeedsDs) writer.write_qk(sums.qk);
  }

  // Returns whether it was the item's last.
  DEVICE bool take_step(const Item& item, Sums& sums, const RowStatistics<kWidth>& of_rows) {
    const uint32_t stage = storage_.stream_pipeline.stage(step_use_);
    const auto& streamed = storage_.streamed[stage];
    storage_.stream_pipeline.wait_full(step_use_);

    // S = Q Kᵀ and dP = dO Vᵀ
    float scores[kWidth / 2], gradients[kWidth / 2];
    await_turn();
    warpgroup::mma_ABt<kDtype>(scores, own_rows(held().qk), operand<Inner::channels>(streamed.qk));
    if constexpr (Config::kNeedsDs)
      warpgroup::mma_ABt<kDtype>(gradients, own_rows(held().v), operand<Inner::channels>(streamed.v));
    pass_turn();

    // P and dS
    const Step step = storage_.steps[stage];
    const ScoreGradients<Config> rules(
        {params_.problem.forward, item, first_row() + int(varying_zero(step_use_)), step});
    warpgroup::mma_wait<Config::kNeedsDs ? 1 : 0>(scores);
    const auto await_gradients = [&] { warpgroup::mma_wait(gradients); };
    if constexpr (Config::kHoldsKeys) {
      const ColumnStatistics<kWidth> of_columns{ptx::shared_address(storage_.statistics[stage])};
      rules.apply(scores, gradients, of_columns, await_gradients);
    } else {
      rules.apply(scores, gradients, of_rows, await_gradients);
    }
    Packed p, ds;
    if constexpr (Config::kSumsValues) pack_weights<kDtype>(p, scores);
    if constexpr (Config::kNeedsDs) pack_weights<kDtype>(ds, gradients);
    if constexpr (Config::kIsFused) share(ds);

    // dV += Pᵀ dO, and dK += dSᵀ Q or dQ += dS K
    await_turn();
    if constexpr (Config::kSumsValues)
      warpgroup::mma_AB<kDtype>(sums.values, p, operand<Inner::rows>(streamed.v), /*accumulate=*/true);
    if constexpr (Config::kNeedsDs)
      warpgroup::mma_AB<kDtype>(sums.qk, ds, operand<Inner::rows>(streamed.qk), /*accumulate=*/true);

    // dQᵀ = Kᵀ dSᵀ, over the keys of both consumers
    float query_sums[Config::kPartRows / 2];
    if constexpr (Config::kIsFused) start_query_sums(query_sums);
    pass_turn();
    const bool is_last = ptx::uniform(storage_.steps[stage].is_last);  // only now is a register free
    constexpr int kPending = Config::kIsFused ? 1 : 0;
    if constexpr (Config::kSumsValues) warpgroup::mma_wait<kPending>(sums.values);
    if constexpr (Config::kNeedsDs) warpgroup::mma_wait<kPending>(sums.qk);
    release(storage_.stream_pipeline, step_use_);
    if constexpr (Config::kIsFused) stage_query_sums(query_sums);
    return is_last;
  }

  DEVICE void share(const Packed& ds) const {
    using Ds = typename Shared::Ds;
    const int lane = ptx::lane();
    const uint32_t start = ptx::shared_address(&storage_.ds[step_use_ % 2]) +
                           Ds::offset(lane / 16 * 8 + lane % 8, first_row() / kChunkChannels + lane / 8 % 2);
    UNROLL
    for (int slice = 0; slice < kWidth / 16; ++slice)
      ptx::store_matrices_transposed(start + 16 * slice * kSlabRowBytes, ds[slice]);
    ptx::fence_async_proxy();
    storage_.ds_written.arrive_as_warp();
  }

  DEVICE void start_query_sums(float (&sums)[Config::kPartRows / 2]) const {
    constexpr bool kPartsAreChannels = Config::kPartRows == kWidth;
    const warpgroup::Transposed<typename Shared::Held::Qk> keys(
        ptx::shared_address(&held().qk) + (varying_zero(step_use_) << 10), kPartsAreChannels ? index_ : 0);
    const auto ds = operand<Inner::channels>(storage_.ds[step_use_ % 2],
                                             kPartsAreChannels ? 0 : index_ * Config::kPartRows);
    storage_.ds_written.wait(step_use_ % 2);
    warpgroup::mma_ABt<kDtype>(sums, keys, ds);
  }

  DEVICE void stage_query_sums(float (&sums)[Config::kPartRows / 2]) const {
    const uint32_t start =
        ptx::shared_address(&storage_.query_sums[index_][0][threadIdx.x % kWarpgroupThreads]);
    storage_.sums_empty[index_].wait(step_use_ % 2 ^ 1);
    warpgroup::mma_wait(sums);
    UNROLL
    for (int i = 0; i < Config::kPartRows / 2; i += 4) {
      ptx::store_shared(start + i * kWarpgroupThreads * sizeof(float),
                        {__float_as_uint(sums[i]), __float_as_uint(sums[i + 1]), __float_as_uint(sums[i + 2]),
                         __float_as_uint(sums[i + 3])});
    }
    ptx::fence_async_proxy();
    storage_.job_is_staged(kSumParts * step_use_ + index_).arrive_as_warp();
  }

  DEVICE int first_row() const { return index_ * kWarpgroupRows + threadIdx.x / 32 % 4 * 16; }
  DEVICE const auto& held() const { return storage_.held[storage_.held_pipeline.stage(item_use_)]; }

  template <Inner kInner, class Tile>
  DEVICE static auto operand(const Tile& tile, uint32_t first_row = 0) {
    return warpgroup::Operand<Tile, kInner>(ptx::shared_address(&tile) + first_row * kSlabRowBytes);
  }
  template <class Tile>
  DEVICE auto own_rows(const Tile& tile) const {
    return operand<Inner::channels>(tile, index_ * kWarpgroupRows + 8 * varying_zero(step_use_));
  }

  template <class Pipeline>
  DEVICE static void release(Pipeline& pipeline, uint32_t use) {
    if (ptx::lane() == 0) pipeline.release(use);
  }

  // As in prefill, wider heads leave the tensor cores no gap to fill.
  static constexpr bool kTakesTurns = Config::kDimV <= 128;

  DEVICE void await_turn() const {
    if (kTakesTurns) ptx::named_barrier_sync(kFirstTurn + index_, kConsumers * kWarpgroupThreads);
  }
  DEVICE void pass_turn() const {
    if (kTakesTurns) ptx::named_barrier_arrive(kFirstTurn + (index_ ^ 1), kConsumers * kWarpgroupThreads);
  }

  const Params& params_;
  Shared& storage_;
  int index_;
  uint32_t item_use_ = 0, step_use_ = 0;
};

}  // namespace attngen::backward::hopper
