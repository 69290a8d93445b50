// Walks the summaries of the split requests in float32, and leaves in the place of each piece's Z the state
// that the piece starts from. A warp has a row of the state, and a lane four of its channels.
#pragma once

#include "device/ptx/warp.cuh"
#include "linear/step/lane_rows.cuh"
#include "linear/step/params.h"

namespace attngen::linear::step {

constexpr int kChainChannels = 4 * kWarpLanes;  // all that the delta rule has

// Multiplies the block's rows by one M after another. Each warp holds a band of M's rows, so that M is read
// once.
class Mapper {
 public:
  DEVICE Mapper(const Problem& problem, const Reals& maps, int head, int slot)
      : maps_(maps),
        row_stride_(problem.key_dim / 4),
        rows_(4 * ptx::lane() < problem.key_dim ? problem.key_dim - warp() * kBand : 0),
        next_(reinterpret_cast<const float4*>(maps.address(slot, head, warp() * kBand)) + ptx::lane()) {
    UNROLL
    for (int row = 0; row < kBand; ++row) fetch(row);
  }

  // Gives `sum` + S M, and sends for each row of the next slot's M as soon as it has room.
  DEVICE float4 add_mapped(float4 sum, float4 state, bool has_next) {
    __shared__ float4 states[kChainRows][kWarpLanes], products[kChainRows][kChainRows][kWarpLanes];
    states[warp()][ptx::lane()] = state;
    __syncthreads();
    next_ += maps_.strides[0] / int(sizeof(float4)) - kBand * row_stride_;
    if (!has_next) rows_ = 0;
    float4 own[kChainRows] = {};
    UNROLL
    for (int i = 0; i < kBand; i += 4) {
      UNROLL
      for (int row = 0; row < kChainRows; ++row) {
        const float4 four = states[row][(warp() * kBand + i) / 4];
        const float factors[] = {four.x, four.y, four.z, four.w};
        UNROLL
        for (int j = 0; j < 4; ++j) own[row] = plus_scaled(own[row], factors[j], band_[i + j]);
      }
      UNROLL
      for (int j = 0; j < 4; ++j) fetch(i + j);
    }
    UNROLL
    for (int row = 0; row < kChainRows; ++row) products[row][warp()][ptx::lane()] = own[row];
    __syncthreads();
    UNROLL
    for (int other = 0; other < kChainRows; ++other)
      sum = plus_scaled(sum, 1, products[warp()][other][ptx::lane()]);
    return sum;
  }

 private:
  static constexpr int kBand = kChainChannels / kChainRows;

  DEVICE static int warp() { return threadIdx.x / kWarpLanes; }
  // One row after another.
  DEVICE void fetch(int row) {
    if (row < rows_) band_[row] = *next_;
    next_ += row_stride_;
  }

  const Reals& maps_;
  int row_stride_, rows_;
  const float4* next_;
  float4 band_[kBand] = {};
};

// Of the request whose first piece has this slot.
DEVICE void chain_request(const Params& params, int slot, int head, int row, int channel) {
  const Problem& problem = params.problem;
  const Pieces& pieces = params.pieces;
  const int read_slot = pieces.split[slot].read_slot, last = slot + pieces.split[slot].successors;
  const bool exists = channel < problem.key_dim;
  const Reals& source = problem.source;
  float4 state =
      FetchedFour(source.dtype, source.address(read_slot, head, row, channel), exists && read_slot != kNoSlot)
          .values();
  const auto stored = [&]() -> float4& {
    return *reinterpret_cast<float4*>(pieces.ends.address(slot, head, row, channel));
  };
  // S = S M + Z
  const auto walk = [&](auto add_mapped) {
    NO_UNROLL
    for (; slot < last; ++slot) {
      const float4 next = add_mapped(exists ? stored() : float4{});
      if (exists) stored() = state;
      state = next;
    }
  };
  if (problem.mixer == Mixer::mamba2) {
    walk([&](float4 z) {
      return plus_scaled(z, *reinterpret_cast<float*>(pieces.maps.address(slot, head)), state);
    });
  } else {
    Mapper mapper(problem, pieces.maps, head, slot);
    walk([&](float4 z) { return mapper.add_mapped(z, state, slot + 1 < last); });
  }
  if (exists) stored() = state;
}

DEVICE void chain(const Params& params) {
  const int head = params.heads.remainder(blockIdx.x);
  const int row = params.heads.quotient(blockIdx.x) * kChainRows + threadIdx.x / kWarpLanes;
  NO_UNROLL
  for (int slot = 0; slot < params.pieces.counts->split; slot += params.pieces.split[slot].successors + 1) {
    NO_UNROLL
    for (int first = 0; first < params.problem.key_dim; first += kChainChannels)
      chain_request(params, slot, head, row, first + 4 * ptx::lane());
  }
}

}  // namespace attngen::linear::step
