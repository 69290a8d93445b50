// Ends a query row: counts the sink, writes the softmax results, and stores the output in its format.
#pragma once

#include "attention/softmax.cuh"
#include "common/minifloat.h"

namespace attngen::attention {

template <class Config>
DEVICE bool wants_true_maximum(const Problem& problem) {
  return Config::kReturnSoftmax != Option::off && problem.stats.data;
}

template <class Config>
class OutputRow {
 public:
  // Of the threads that share a row, one `writes_softmax`.
  DEVICE OutputRow(const Problem& problem, const Tile& tile, Query query, RowTotal total, bool writes_softmax)
      : problem_(problem), tile_(tile), query_(query), exists_(tile.exists(query)) {
    if (!tile.is_real(query)) total = {ATTNGEN_MINUS_INFINITY, 0};
    const bool saw_keys = total.sum != 0;
    float share = 1;
    if (enabled(Config::kSinks, problem.sinks.data)) {
      const float sink = problem.sinks.at(0, query.head) * kLog2E, top = fmaxf(total.top, sink);
      share = rebase(total.top, top);
      total = {top, total.sum * share + (sink == ATTNGEN_MINUS_INFINITY ? 0.f : rebase(sink, top))};
    }
    const float v_scale = problem.v_scale.at_or(tile.sequence.index, tile.kv_head, 1.f);
    normalizer_ = saw_keys ? share * v_scale * ptx::reciprocal(total.sum) : 0.f;
    keep_bits_ = saw_keys ? ~0u : 0u;
    if (Config::kReturnSoftmax != Option::off && writes_softmax && exists_) write_softmax(total);
  }

  // What the weighted sum of values must be multiplied by.
  DEVICE float normalizer() const { return normalizer_; }

  // Stores eight channels from `channel` on. The whole warp calls this, neighbouring lanes with neighbouring
  // channels of one row.
  template <bool kQuantized>
  DEVICE void store(int channel, const uint32_t (&pairs)[4]) const {
    // Padding rows may have been computed from anything, NaN included.
    const uint4 kept = {pairs[0] & keep_bits_, pairs[1] & keep_bits_, pairs[2] & keep_bits_, pairs[3] & keep_bits_};
    const bool wanted = exists_ && channel < problem_.head_dim.v;
    if constexpr (kQuantized) {
      store_quantized(channel, kept, wanted);
    } else if (wanted) {
      *reinterpret_cast<uint4*>(out_ + 2 * channel) = kept;
    }
  }

  DEVICE static bool is_quantized(const Problem& problem) {
    return enabled(Config::kQuantizedOutput, problem.output_format != OutputFormat::same);
  }

 private:
  DEVICE void write_softmax(RowTotal total) const {
    if (problem_.lse.data) {
      *reinterpret_cast<float*>(tile_.address(problem_.lse, query_)) = (total.top + ptx::log2(total.sum)) * kLn2;
    }
    if (problem_.stats.data) {
      float* stats = reinterpret_cast<float*>(tile_.address(problem_.stats, query_));
      stats[0] = total.top * kLn2;
      stats[1] = total.sum;
    }
  }

  DEVICE void store_quantized(int channel, uint4 pairs, bool wanted) const {
    const float to_stored = problem_.out_scale ? inverse(*problem_.out_scale) : 1.f;
    float x[8];
    const uint32_t words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
    UNROLL for (int i = 0; i < 4; ++i) {
      const float2 pair = ptx::unpack<Config::kDtype>(words[i]);
      x[2 * i] = pair.x * to_stored;
      x[2 * i + 1] = pair.y * to_stored;
    }
    if (problem_.output_format == OutputFormat::fp8) {
      uint64_t codes = 0;
      UNROLL for (int i = 0; i < 8; ++i) codes |= uint64_t(E4m3::encode(x[i])) << 8 * i;
      if (wanted) *reinterpret_cast<uint64_t*>(out_ + channel) = codes;
      return;
    }
    float largest = 0;
    UNROLL for (float value : x) largest = fmaxf(largest, fabsf(value));
    largest = fmaxf(largest, __shfl_xor_sync(ptx::kAllLanes, largest, 1));
    const uint32_t block_scale = E4m3::encode(largest * (1 / E2m1::kLargest));
    const float to_code = inverse(E4m3::decode(block_scale));
    uint32_t codes = 0;
    UNROLL for (int i = 0; i < 8; ++i) codes |= E2m1::encode(x[i] * to_code) << 4 * i;
    if (!wanted) return;
    *reinterpret_cast<uint32_t*>(out_ + channel / 2) = block_scale ? codes : 0;
    if (channel % kFp4BlockChannels == 0) {
      tile_.address(problem_.out_block_scales, query_)[channel / kFp4BlockChannels] = char(block_scale);
    }
  }

  // One Newton step rounds the reciprocal of a normal number as a division would.
  DEVICE static float inverse(float x) {
    const float estimate = ptx::reciprocal(x);
    return fmaf(estimate, fmaf(-x, estimate, 1.f), estimate);
  }

  const Problem& problem_;
  const Tile& tile_;
  Query query_;
  bool exists_;
  char* out_ = tile_.address(problem_.out, query_);
  float normalizer_;
  uint32_t keep_bits_;
};

// Ends the 16 rows from `first_row` on, which the warp holds as an accumulator.
template <class Config, int kSize>
DEVICE void write_rows(const Problem& problem, const Tile& tile, int first_row, const float (&output)[kSize],
                       const OnlineSoftmax& softmax, float to_log2) {
  constexpr int kGroups = kSize / 16;  // of 32 channels, of which each lane of a quad stores 8
  const int lane = ptx::lane();
  UNROLL for (int half = 0; half < 2; ++half) {
    float factor;
    const RowTotal total = softmax.total(half, to_log2, wants_true_maximum<Config>(problem), factor);
    const OutputRow<Config> row(problem, tile, tile.query(first_row + fragment::row(lane, half)), total,
                                lane % 4 == 0);
    factor *= row.normalizer();
    uint32_t pairs[kGroups][4];
    UNROLL for (int group = 0; group < kGroups; ++group) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = fragment::element(half, 8 * group + 2 * i);
        pairs[group][i] = ptx::pack<Config::kDtype>(output[at] * factor, output[at + 1] * factor);
      }
      ptx::quad_transpose(pairs[group]);
    }
    if (!row.is_quantized(problem)) {
      UNROLL for (int group = 0; group < kGroups; ++group) {
        row.template store<false>(32 * group + lane % 4 * 8, pairs[group]);
      }
      continue;
    }
    // Quantising takes many instructions, so the groups move through one copy of them.
    NO_UNROLL for (int group = 0; group < kGroups; ++group) {
      row.template store<true>(32 * group + lane % 4 * 8, pairs[0]);
      UNROLL for (int i = 4; i < 4 * kGroups; ++i) pairs[i / 4 - 1][i % 4] = pairs[i / 4][i % 4];
    }
  }
}

}  // namespace attngen::attention
