// A warp that keeps one slab of the channels of Oᵀ += Vᵀ Pᵀ.
//
// A quad has eight neighbouring channels: two rows in each of four products. The columns are the heads.
#pragma once

#include "mla/epilogue.cuh"
#include "mla/transposed/operands.cuh"

namespace attngen::mla::transposed {

template <class Config>
class OutputWarp {
 public:
  DEVICE OutputWarp(const Params& params, Storage<Config>& storage, int slab)
      : params_(params), storage_(storage), slab_(slab) {}

  DEVICE void attend(int request) {
    Output output = {};
    int slot;
    NO_UNROLL
    for (bool ends = false; !ends; ++use_) {
      storage_.loaded.wait_full(use_);
      ends = ptx::uniform(storage_.note(use_).ends_segment);
      slot = ptx::uniform(storage_.note(use_).slot);
      Values values;
      widen(values);
      storage_.loaded.empty(use_).arrive_as_warp();

      // O = 2^(old max - new max) O + P V
      rescale(output);
      const warpgroup::Operand<Slab> weights(ptx::shared_address(&storage_.weights[weighings_ % 2]));
      UNROLL
      for (int i = 0; i < kProducts; ++i)
        warpgroup::mma_ABt<Dtype::bf16>(output[i], values[i], weights, /*accumulate=*/true);
      UNROLL
      for (auto& product : output) warpgroup::mma_wait(product);
      storage_.weighed.empty(weighings_++).arrive_as_warp();
    }
    if (slot < 0 && params_.problem.rotates_back() && slab_ == kOutputWarps - 1) rotate_back(output, request);
    rescale(output);
    storage_.weighed.empty(weighings_++).arrive_as_warp();
    store(output, request, slot);
  }

 private:
  using Layout = RowLayout<Config>;
  static constexpr int kProducts = TwinRun::kChannels / 2, kSlots = kRows / 4;
  using Output = float[kProducts][2 * kSlots];
  using Values = Fragments[kProducts];

  DEVICE uint32_t first_channel() const {
    return slab_ * kSlabChannels + ptx::lane() / 4 * TwinRun::kChannels;
  }

  DEVICE void widen(Values& values) const {
    const auto with = [&](auto read) {
      UNROLL
      for (int i = 0; i < kStepKeys / 8; ++i) {
        const auto* rows = storage_.stage(use_) + fragment::column(ptx::lane(), 2 * i);
        const TwinRun run = read(rows[0], rows[1], first_channel());
        UNROLL
        for (int j = 0; j < TwinRun::kChannels; ++j) values[j / 2][i / 2][i % 2 * 2 + j % 2] = run.pairs[j];
      }
    };
    if (Layout::kMayBeFp4 && ptx::uniform(storage_.note(use_).is_fp4)) {
      with([](auto... where) { return TwinRun::from_fp4<Config>(where...); });
    } else if (Layout::kIsV4 && slab_ * kSlabChannels == Layout::kFp8Channels) {
      with([](auto... where) { return TwinRun::from_bf16<Config>(where...); });
    } else {
      with([](auto... where) { return TwinRun::from_fp8<Config>(where...); });
    }
  }

  // Waits for the softmax.
  DEVICE void rescale(Output& output) const {
    storage_.weighed.wait_full(weighings_);
    const float* factors = storage_.factors[weighings_ % 2];
    if (!__any_sync(ptx::kAllLanes, factors[ptx::lane()] != 1)) return;
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float factor = factors[fragment::column(ptx::lane(), slot)];
      UNROLL
      for (int i = 0; i < TwinRun::kChannels; ++i) output[i / 2][fragment::element(i % 2, slot)] *= factor;
    }
  }

  DEVICE void rotate_back(Output& output, int request) const {
    static_assert(2 * InverseRope::kMostFrequencies == kSlabChannels);
    const Problem& problem = params_.problem;
    const Angle own = problem.inverse_rope.angle(problem.position_of(request), ptx::lane());
    UNROLL
    for (int i = 0; i < kProducts; ++i) {
      const Angle angle = angle_of_lane(own, ptx::lane() / 4 * kProducts + i);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        angle.undo(output[i][fragment::element(0, slot)], output[i][fragment::element(1, slot)]);
    }
  }

  DEVICE void store(const Output& output, int request, int part_slot) const {
    const bool is_part = part_slot >= 0;
    UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const RowTarget target =
          target_of<Config>(params_, request, part_slot, fragment::column(ptx::lane(), slot));
      const auto x = [&](int i) { return output[i / 2][fragment::element(i % 2, slot)]; };
      float factor = 1;
      if (is_part) {
        float largest = 0;
        UNROLL
        for (int i = 0; i < TwinRun::kChannels; ++i) largest = fmaxf(largest, fabsf(x(i)));
        UNROLL
        for (int lanes = 4; lanes < 32; lanes *= 2)
          largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, lanes));
        factor = scale_part(params_.parts, target, slab_, largest, ptx::lane() < 4);
      }
      const auto pair = [&](int i) { return pack_output<Config>(x(i) * factor, x(i + 1) * factor, is_part); };
      if (target.start)
        store_output(target.start + 2 * first_channel(), {pair(0), pair(2), pair(4), pair(6)}, is_part);
    }
  }

  const Params& params_;
  Storage<Config>& storage_;
  int slab_;
  uint32_t use_ = 0, weighings_ = 0;  // of `loaded`, and of `weighed`
};

}  // namespace attngen::mla::transposed
