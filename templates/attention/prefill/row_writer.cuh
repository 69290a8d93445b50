// Writes the rows of an accumulator to the output, 16 bytes a lane.
#pragma once

#include "attention/parts/output.cuh"
#include "attention/prefill/parts.h"
#include "device/ptx/mma.cuh"
#include "device/ptx/shared.cuh"

namespace attngen::prefill {

// Of 32 channels, a lane holds two in each eight, and is to store eight in a row. Both transposes do that.
struct ShuffleTranspose {
  DEVICE uint4 operator()(uint32_t (&pairs)[4]) const {
    ptx::quad_transpose(pairs);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// Two instructions rather than sixteen, for a kernel on SM90 with shared memory to spare.
class StagedTranspose {
 public:
  using Space = uint4[32];

  DEVICE explicit StagedTranspose(uint32_t space) : space_(space) {}
  DEVICE uint4 operator()(const uint32_t (&pairs)[4]) const {
    const int lane = ptx::lane();
    __syncwarp();
    ptx::store_matrices(address(lane % 8, lane / 8), pairs);
    __syncwarp();
    return ptx::load_shared(address(lane / 4, lane % 4));
  }

 private:
  DEVICE uint32_t address(int row, int chunk) const { return space_ + row * 64 + (chunk ^ row / 2) * 16; }

  uint32_t space_;
};

// Multiplies by Sage's scales of V, if there are any. Channels past the head size are never stored.
template <class Config, int kSize>
DEVICE void scale_channels(const attention::Problem& problem, const attention::Tile& tile,
                           float (&output)[kSize]) {
  if (Config::kSage == Option::off || !problem.v_channel_scales) return;
  const float* scales = problem.v_channel_scales + tile.sequence.index * problem.v_channel_batch_stride +
                        tile.kv_head * problem.v_channel_stride + fragment::column(ptx::lane(), 0);
  UNROLL
  for (int slot = 0; slot < kSize / 2; ++slot) {
    const int channel = fragment::column(0, slot);
    const float scale = channel / 16 * 16 < problem.head_dim.v ? __ldg(scales + channel) : 0;
    output[fragment::element(0, slot)] *= scale, output[fragment::element(1, slot)] *= scale;
  }
}

// One of a lane's two rows. Constructing it needs only the softmax, so that can overlap the last product.
template <class Config>
class RowWriter {
 public:
  using Result = PartResult<Config::kRows, Config::kTileBlocks * Config::kDimV>;

  // If `*part` is set, the row goes there as it is, to be combined later.
  template <class Softmax>
  DEVICE RowWriter(const attention::Problem& problem, const attention::Tile& tile, int first_row, int half,
                   const Softmax& softmax, float to_log2, Result* const* part = nullptr)
      : half_(half),
        row_in_tile_(first_row + fragment::row(ptx::lane(), half)),
        part_(part),
        total_(attention::spoiled_with(
            tile, softmax.total(half, to_log2, attention::wants_true_maximum<Config>(problem), factor_))),
        row_(problem, tile, tile.query(row_in_tile_), total_, ptx::lane() % 4 == 0 && !is_part()) {
    if (is_part()) {
      *reinterpret_cast<float2*>((*part_)->totals[row_in_tile_]) = {total_.max, total_.sum};
    } else {
      factor_ *= row_.normalizer();
    }
  }

  template <int kSize, class Transpose>
  DEVICE void write(const float (&output)[kSize], Transpose transpose) const {
    is_part() ? write_part(output) : write_output(output, transpose);
  }

 private:
  DEVICE bool is_part() const { return Config::kSplitsKeys && *part_; }

  template <int kSize>
  DEVICE void write_part(const float (&output)[kSize]) const {
    if (!row_.exists()) return;
    float* sums = (*part_)->sums[row_in_tile_] + Config::first_channel() + fragment::column(ptx::lane(), 0);
    UNROLL
    for (int slot = 0; slot < kSize / 2; slot += 2) {
      const float* pair = &output[fragment::element(half_, slot)];
      __stcg(reinterpret_cast<float2*>(sums + fragment::column(0, slot)),
             float2{pair[0] * factor_, pair[1] * factor_});
    }
  }

  template <int kSize, class Transpose>
  DEVICE void write_output(const float (&output)[kSize], Transpose transpose) const {
    constexpr int kGroups = ceil_div(kSize, 16);  // of 32 channels
    uint4 mine[kGroups];
    UNROLL
    for (int group = 0; group < kGroups; ++group) {
      uint32_t pairs[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        // Channels past the accumulator's are never stored.
        const int at = fragment::element(half_, lesser(8 * group + 2 * i, kSize / 2 - 2));
        pairs[i] = row_.pack(output[at] * factor_, output[at + 1] * factor_);
      }
      mine[group] = transpose(pairs);
    }
    if (__any_sync(ptx::kAllLanes, !row_.saw_keys())) {
      UNROLL
      for (uint4& channels : mine) channels = row_.saw_keys() ? channels : uint4{};
    }
    const int first_channel = Config::first_channel() + ptx::lane() % 4 * 8;
    if (!row_.is_quantized()) {
      UNROLL
      for (int group = 0; group < kGroups; ++group) row_.store(32 * group + first_channel, mine[group]);
      return;
    }
    if constexpr (Config::kQuantizedOutput != Option::off) {
      const float to_stored = row_.to_stored();
      if (row_.is_fp8()) {
        UNROLL
        for (int group = 0; group < kGroups; ++group)
          row_.store_fp8(32 * group + first_channel, mine[group], to_stored);
        return;
      }
      // NVFP4 takes many instructions, so the groups move through one copy of them.
      NO_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        row_.store_nvfp4(32 * group + first_channel, mine[0], to_stored);
        UNROLL
        for (int i = 1; i < kGroups; ++i) mine[i - 1] = mine[i];
      }
    }
  }

  int half_, row_in_tile_;
  Result* const* part_;
  float factor_;
  RowTotal total_;
  attention::OutputRow<Config> row_;
};

}  // namespace attngen::prefill
