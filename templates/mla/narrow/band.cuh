// One warp's part of both products: a band of 16 heads, over two slabs of the latent channels.
//
// Lane t of a quad has run t of each slab. Its pair i stands in a product where channels 8 i + 2 t and 8 i +
// 2 t + 1 would, for queries, keys and output alike, so no channel changes lanes.
#pragma once

#include "device/ptx/mma.cuh"
#include "device/softmax.cuh"
#include "mla/epilogue.cuh"
#include "mla/narrow/operands.cuh"

namespace attngen::mla::narrow {

template <class Config>
class Band {
 public:
  static constexpr int kSlabs = kWarpChannels / kSlabChannels;
  using Scores = float[kStageKeys / 2];

  DEVICE Band(const Problem& problem, int request) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Query query = problem.query(request, fragment::row(ptx::lane(), half));
      if (!query.exists()) continue;
      UNROLL
      for (int slab = 0; slab < kSlabs; ++slab) {
        const auto* run =
            reinterpret_cast<const uint4*>(query.in(problem.q[kLatent]) + 2 * first_channel(slab));
        queries_[slab][half] = Run::of(__ldg(run), __ldg(run + 1));
      }
      if (Config::kRopeDim)
        rope_queries_[half] =
            __ldg(reinterpret_cast<const uint2*>(query.in(problem.q[kRope]) + rope_offset()));
    }
  }

  // S += Q Kᵀ. The keys stay in registers.
  DEVICE void score(Scores& scores, const Storage::Stage& stage, bool is_fp4) {
    const unsigned char* rows[] = {stage[fragment::row(ptx::lane(), 0)],
                                   stage[fragment::row(ptx::lane(), 1)]};
    UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const uint32_t channel = first_channel(slab);
      Run(&keys)[2] = keys_[slab];
      const auto read = [&](auto from) { keys[0] = from(rows[0]), keys[1] = from(rows[1]); };
      if (is_fp4) {
        read([&](auto row) { return Run::from_fp4<Config>(row, channel); });
      } else if (Layout::kIsV4 && slab == kSlabs - 1 && has_last_slab_) {
        read([&](auto row) { return Run::from_bf16(bf16_channel<Config>(row, channel)); });
      } else {
        read([&](auto row) { return Run::from_fp8<Config>(row, channel); });
      }
      UNROLL
      for (int i = 0; i < kRunPairs; i += 2) {
        const uint32_t *top = queries_[slab][0].pairs + i, *bottom = queries_[slab][1].pairs + i;
        UNROLL
        for (int half = 0; half < 2; ++half)
          ptx::mma<Dtype::bf16>(scores + 4 * half, {top[0], bottom[0], top[1], bottom[1]},
                                keys[half].pairs[i], keys[half].pairs[i + 1]);
      }
    }
    UNROLL
    for (int half = 0; half < (Config::kRopeDim ? 2 : 0); ++half) {
      const uint2 keys = read_as<uint2>(rows[half] + kPackedRopeOffset + rope_offset());
      ptx::mma<Dtype::bf16>(scores + 4 * half,
                            {rope_queries_[0].x, rope_queries_[1].x, rope_queries_[0].y, rope_queries_[1].y},
                            keys.x, keys.y);
    }
  }

  // O += P V, with V the keys that were scored last
  DEVICE void add(const Scores& weights) {
    uint32_t operand[1][4];
    pack_weights<Dtype::bf16>(operand, weights);
    UNROLL
    for (int i = 0; i < kSlabs * kRunPairs; ++i) {
      const auto values = [&](int half) {
        return ptx::transpose_matrix(keys_[i / kRunPairs][half].pairs[i % kRunPairs]);
      };
      ptx::mma<Dtype::bf16>(output_ + 4 * i, operand[0], values(0), values(1));
    }
  }

  DEVICE void rescale(const OnlineSoftmax<Dtype::bf16>& softmax) { softmax.rescale(output_); }

  DEVICE void store(const Params& params, const Segment& segment, float2 factors) {
    const Problem& problem = params.problem;
    const bool is_part = segment.slot >= 0;
    if (!is_part && problem.rotates_back()) rotate_back(problem, segment.request);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const RowTarget target =
          target_of<Config>(params, segment.request, segment.slot, fragment::row(ptx::lane(), half));
      const float factor =
          is_part ? scale_part(params.parts, target, threadIdx.x / 32,
                               largest_in_row(output_, half, kWarpChannels), threadIdx.x % 4 == 0)
          : half  ? factors.y
                  : factors.x;
      if (!target.start) continue;
      UNROLL
      for (int i = 0; i < kSlabs * kRunChannels; i += 8) {
        const auto x = [&](int j) { return output_[fragment::element(half, i + j)] * factor; };
        const auto pair = [&](int j) { return pack_output<Config>(x(j), x(j + 1), is_part); };
        store_output(target.start + 2 * (first_channel(i / kRunChannels) + i % kRunChannels),
                     {pair(0), pair(2), pair(4), pair(6)}, is_part);
      }
    }
  }

 private:
  using Layout = RowLayout<Config>;
  static_assert(kWarps * kWarpChannels == Config::kLatentDim);
  static_assert(Config::kDtype == Dtype::bf16 && Config::kRopeDim % (16 * kWarps) == 0 &&
                Config::kRopeDim <= 16 * kWarps);

  DEVICE static uint32_t first_channel(int slab) {
    return (threadIdx.x / 32 * kSlabs + slab) * kSlabChannels + threadIdx.x % 4 * kRunChannels;
  }
  // Of this lane's four RoPE channels.
  DEVICE static uint32_t rope_offset() { return threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8; }

  // Only the last slab rotates.
  DEVICE void rotate_back(const Problem& problem, int request) {
    static_assert(2 * InverseRope::kMostFrequencies == kSlabChannels);
    if (!has_last_slab_) return;
    const Angle own = problem.inverse_rope.angle(problem.position_of(request), ptx::lane());
    UNROLL
    for (int i = 0; i < kRunPairs; ++i) {
      const Angle angle = angle_of_lane(own, threadIdx.x % 4 * kRunPairs + i);
      float* pairs = output_ + 4 * ((kSlabs - 1) * kRunPairs + i);
      angle.undo(pairs[0], pairs[1]);
      angle.undo(pairs[2], pairs[3]);
    }
  }

  bool has_last_slab_ = ptx::uniform(threadIdx.x / 32) == kWarps - 1;
  Run queries_[kSlabs][2] = {}, keys_[kSlabs][2];
  uint2 rope_queries_[2] = {};
  float output_[kSlabs * kRunPairs * 4] = {};
};

}  // namespace attngen::mla::narrow
