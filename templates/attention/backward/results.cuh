// Writes what a warp has summed for its 16 held rows.
#pragma once

#include "attention/backward/config.cuh"
#include "device/fragment.h"
#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::backward {

// Thread 0 gets the sum, in an order that never changes.
template <int kWarps>
DEVICE float sum_over_block(float x, float (&of_warps)[kWarps]) {
  x = ptx::reduce_lanes<32>(x, [](float a, float b) { return a + b; });
  __syncthreads();
  if (ptx::lane() == 0) of_warps[threadIdx.x / 32] = x;
  __syncthreads();
  UNROLL
  for (int warp = 1; warp < kWarps; ++warp) x += of_warps[warp];
  return x;
}

template <class Config>
class ResultWriter {
 public:
  DEVICE ResultWriter(const Params& params, const Item& item, int first_row)
      : problem_(params.problem), schedule_(params.schedule), item_(item), first_row_(first_row) {}

  // dK, or dQ
  DEVICE void write_qk(const float (&sums)[Config::kDimQk / 2]) const {
    const attention::Problem& forward = problem_.forward;
    write(sums, forward.scale, Config::kHoldsKeys ? problem_.grad_k : problem_.grad_q, forward.head_dim.qk,
          0);
  }
  DEVICE void write_values(const float (&sums)[Config::kDimV / 2]) const {
    const attention::Problem& forward = problem_.forward;
    const float factor = Config::kDropout == Option::off ? 1.f : ptx::rounded_reciprocal(1 - forward.dropout);
    write(sums, factor, problem_.grad_v, forward.head_dim.v, Config::kDimQk);
  }

 private:
  using Held = Side<Config::kHoldsKeys>;

  template <int kSize>
  DEVICE void write(const float (&sums)[kSize], float factor, const Rows& rows, int channels,
                    int place_in_partial) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + fragment::row(ptx::lane(), half);
      if (Config::kHoldsKeys && schedule_.splits > 1) {
        const int64_t partial_row = int64_t{item_.partial} * Config::kHeld + row;
        write_partial(sums, half, factor,
                      schedule_.partials + partial_row * (Config::kDimQk + Config::kDimV) + place_in_partial);
      } else {
        char* start = rows.at(item_.sequence.index, Held::token(item_, item_.first + row),
                              Held::head(item_, item_.first_head));
        write_row(sums, half, factor, start, row < item_.count ? channels : 0);
      }
    }
  }

  template <int kSize>
  DEVICE static void write_partial(const float (&sums)[kSize], int half, float factor, float* row) {
    UNROLL
    for (int slot = 0; slot < kSize / 2; slot += 2) {
      const float* pair = &sums[fragment::element(half, slot)];
      *reinterpret_cast<float2*>(row + fragment::column(ptx::lane(), slot)) = {pair[0] * factor,
                                                                               pair[1] * factor};
    }
  }

  template <int kSize>
  DEVICE static void write_row(const float (&sums)[kSize], int half, float factor, char* row, int channels) {
    UNROLL
    for (int group = 0; group < kSize / 16; ++group) {  // of 32 channels
      uint32_t pairs[4];
      UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &sums[fragment::element(half, 8 * group + 2 * i)];
        pairs[i] = ptx::pack<Config::kDtype>(pair[0] * factor, pair[1] * factor);
      }
      ptx::quad_transpose(pairs);
      const int channel = 32 * group + ptx::lane() % 4 * kChunkChannels;
      if (channel < channels)
        *reinterpret_cast<uint4*>(row + 2 * channel) = {pairs[0], pairs[1], pairs[2], pairs[3]};
    }
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Item& item_;
  int first_row_;
};

}  // namespace attngen::backward
