// A consumer warpgroup has 64 of the held rows. The two take turns at the tensor cores, so that one's P and
// dS are computed during the other's products. Where dK and dV together would not fit its registers, both
// have the same 64 keys, and each one of the sums.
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
      if constexpr (Config::kSplitsRoles) {
        sweep_in_role(item);
      } else {
        sweep(item);
      }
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
    const RowStatistics<kWidth> of_rows(params_, item, Config::kHoldsKeys ? Config::kHeld : first_row());
    storage_.held_pipeline.wait_full(item_use_);
    NO_UNROLL
    for (bool is_last = false; !is_last; ++step_use_) is_last = take_step(item, sums, of_rows);
    release(storage_.held_pipeline, item_use_);

    const ResultWriter<Config> writer(params_, item, first_row() + varying_zero(step_use_));
    if constexpr (Config::kSumsValues) writer.write_values(sums.values);
    writer.write_qk(sums.qk);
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
    warpgroup::mma_ABt<kDtype>(gradients, own_rows(held().v), operand<Inner::channels>(streamed.v));
    pass_turn();

    // P and dS
    const Step step = storage_.steps[stage];
    const ScoreGradients<Config> rules(
        {params_.problem.forward, item, first_row() + int(varying_zero(step_use_)), step});
    warpgroup::mma_wait<1>(scores);
    const auto await_gradients = [&] { warpgroup::mma_wait(gradients); };
    if constexpr (Config::kHoldsKeys) {
      const ColumnStatistics<kWidth> of_columns{ptx::shared_address(storage_.statistics[stage])};
      rules.apply(scores, gradients, of_columns, await_gradients);
    } else {
      rules.apply(scores, gradients, of_rows, await_gradients);
    }
    Packed p, ds;
    if constexpr (Config::kSumsValues) pack_weights<kDtype>(p, scores);
    pack_weights<kDtype>(ds, gradients);
    if constexpr (Config::kIsFused) share(ds);

    // dV += Pᵀ dO, and dK += dSᵀ Q or dQ += dS K
    await_turn();
    if constexpr (Config::kSumsValues)
      warpgroup::mma_AB<kDtype>(sums.values, p, operand<Inner::rows>(streamed.v), /*accumulate=*/true);
    warpgroup::mma_AB<kDtype>(sums.qk, ds, operand<Inner::rows>(streamed.qk), /*accumulate=*/true);

    // dQᵀ = Kᵀ dSᵀ, over the keys of both consumers
    float query_sums[Config::kPartRows / 2];
    if constexpr (Config::kIsFused) start_query_sums(query_sums);
    pass_turn();
    const bool is_last = ptx::uniform(storage_.steps[stage].is_last);  // only now is a register free
    constexpr int kPending = Config::kIsFused ? 1 : 0;
    if constexpr (Config::kSumsValues) warpgroup::mma_wait<kPending>(sums.values);
    warpgroup::mma_wait<kPending>(sums.qk);
    release(storage_.stream_pipeline, step_use_);
    if constexpr (Config::kIsFused) stage_query_sums(query_sums);
    return is_last;
  }

  DEVICE void sweep_in_role(const Item& item) {
    static_assert(Config::kDimQk == Config::kDimV);
    float sums[Config::kDimV / 2] = {};
    storage_.held_pipeline.wait_full(item_use_);
    NO_UNROLL
    for (bool is_last = false; !is_last; ++step_use_) is_last = take_step_in_role(item, sums);
    release(storage_.held_pipeline, item_use_);

    const ResultWriter<Config> writer(params_, item, first_row() + varying_zero(step_use_));
    index_ == 0 ? writer.write_values(sums) : writer.write_qk(sums);
  }

  DEVICE bool take_step_in_role(const Item& item, float (&sums)[Config::kDimV / 2]) {
    const uint32_t stage = storage_.stream_pipeline.stage(step_use_);
    const auto& streamed = storage_.streamed[stage];
    const bool sums_values = index_ == 0;
    storage_.stream_pipeline.wait_full(step_use_);

    // S = Q Kᵀ, or dP = dO Vᵀ
    float products[kWidth / 2];
    await_turn();
    warpgroup::mma_ABt<kDtype>(products, own_rows(sums_values ? held().qk : held().v),
                               operand<Inner::channels>(sums_values ? streamed.qk : streamed.v));
    pass_turn();

    // P, or dS
    const Step step = storage_.steps[stage];
    const ScoreGradients<Config> rules(
        {params_.problem.forward, item, first_row() + int(varying_zero(step_use_)), step});
    const ColumnStatistics<kWidth> statistics{ptx::shared_address(storage_.statistics[stage])};
    const uint32_t passed = ptx::shared_address(&storage_.weights[0][threadIdx.x % kWarpgroupThreads]);
    auto& pipeline = storage_.weight_pipeline;
    warpgroup::mma_wait(products);
    if (sums_values) {
      float weights[kWidth / 2];
      rules.weigh(products, weights, statistics, [&] {
        UNROLL
        for (float& x : weights) x = 1;
      });
      pipeline.wait_empty(step_use_);
      store_by_thread(passed, weights);
      pipeline.full(step_use_).arrive_as_warp();
    } else {
      rules.subtract_delta(products, statistics);
      pipeline.wait_full(step_use_);
      UNROLL
      for (int i = 0; i < kWidth / 2; i += 4) {
        const uint4 four = ptx::load_shared(passed + i * kWarpgroupThreads * sizeof(float));
        products[i] *= __uint_as_float(four.x), products[i + 1] *= __uint_as_float(four.y);
        products[i + 2] *= __uint_as_float(four.z), products[i + 3] *= __uint_as_float(four.w);
      }
      pipeline.empty(step_use_).arrive_as_warp();
    }
    Packed packed;
    pack_weights<kDtype>(packed, products);

    // dV += Pᵀ dO, or dK += dSᵀ Q
    await_turn();
    warpgroup::mma_AB<kDtype>(sums, packed, operand<Inner::rows>(sums_values ? streamed.v : streamed.qk),
                              /*accumulate=*/true);
    pass_turn();
    const bool is_last = ptx::uniform(storage_.steps[stage].is_last);
    warpgroup::mma_wait(sums);
    release(storage_.stream_pipeline, step_use_);
    return is_last;
  }

  // Each four floats lie beside those of the warpgroup's other threads.
  template <int kSize>
  DEVICE static void store_by_thread(uint32_t start, const float (&x)[kSize]) {
    UNROLL
    for (int i = 0; i < kSize; i += 4) {
      ptx::store_shared(start + i * kWarpgroupThreads * sizeof(float),
                        {__float_as_uint(x[i]), __float_as_uint(x[i + 1]), __float_as_uint(x[i + 2]),
                         __float_as_uint(x[i + 3])});
    }
  }

  DEVICE void share(const Packed& ds) const {
    using Ds = typename Shared::Ds;
    const int lane = ptx::lane();
    const uint32_t start = ptx::shared_address(&storage_.ds) +
                           Ds::offset(lane / 16 * 8 + lane % 8, first_row() / kChunkChannels + lane / 8 % 2);
    storage_.ds_read.wait(step_use_ % 2 ^ 1);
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
    const auto ds = operand<Inner::channels>(storage_.ds, kPartsAreChannels ? 0 : index_ * Config::kPartRows);
    storage_.ds_written.wait(step_use_ % 2);
    warpgroup::mma_ABt<kDtype>(sums, keys, ds);
  }

  DEVICE void stage_query_sums(float (&sums)[Config::kPartRows / 2]) const {
    auto& pipeline = storage_.sum_pipeline;
    const uint32_t job = kSumParts * step_use_ + index_;
    const uint32_t start =
        ptx::shared_address(&storage_.query_sums[pipeline.stage(job)][0][threadIdx.x % kWarpgroupThreads]);
    warpgroup::mma_wait(sums);
    if (ptx::lane() == 0) storage_.ds_read.arrive();
    pipeline.wait_empty(job);
    store_by_thread(start, sums);
    ptx::fence_async_proxy();
    pipeline.full(job).arrive_as_warp();
  }

  DEVICE int first_of_warpgroup() const { return Config::kSplitsRoles ? 0 : index_ * kWarpgroupRows; }
  DEVICE int first_row() const { return first_of_warpgroup() + threadIdx.x / 32 % 4 * 16; }
  DEVICE const auto& held() const { return storage_.held[storage_.held_pipeline.stage(item_use_)]; }

  template <Inner kInner, class Tile>
  DEVICE static auto operand(const Tile& tile, uint32_t first_row = 0) {
    return warpgroup::Operand<Tile, kInner>(ptx::shared_address(&tile) + first_row * kSlabRowBytes);
  }
  template <class Tile>
  DEVICE auto own_rows(const Tile& tile) const {
    return operand<Inner::channels>(tile, first_of_warpgroup() + 8 * varying_zero(step_use_));
  }

  template <class Pipeline>
  DEVICE static void release(Pipeline& pipeline, uint32_t use) {
    if (ptx::lane() == 0) pipeline.release(use);
  }

  DEVICE void await_turn() const {
    ptx::named_barrier_sync(kFirstTurn + index_, kConsumers * kWarpgroupThreads);
  }
  DEVICE void pass_turn() const {
    ptx::named_barrier_arrive(kFirstTurn + (index_ ^ 1), kConsumers * kWarpgroupThreads);
  }

  const Params& params_;
  Shared& storage_;
  int index_;
  uint32_t item_use_ = 0, step_use_ = 0;
};

}  // namespace attngen::backward::hopper
