// Ends a query row: counts the sink, writes the softmax results, and stores the output in its format.
#pragma once

#include <cfloat>

#include "attention/parts/tile.h"
#include "device/channels.cuh"
#include "device/softmax.cuh"

namespace attngen::attention {

template <class Config>
DEVICE bool wants_true_maximum(const Problem& problem) {
  return Config::kReturnSoftmax != Option::off && problem.stats.data;
}

// A NaN in the sum survives any joining of parts, and reaches the output and the LSE.
DEVICE RowTotal spoiled_with(const Tile& tile, const RowTotal& total) {
  return {total.max, tile.is_spoiled() ? tile.v_scale : total.sum};
}

template <class Config>
class OutputRow {
 public:
  // Of the threads that share a row, one `writes_softmax`.
  DEVICE OutputRow(const Problem& problem, const Tile& tile, Query query, RowTotal total, bool writes_softmax)
      : problem_(problem), tile_(tile), query_(query), exists_(tile.exists(query)) {
    if (!tile.is_real(query)) total = {ATTNGEN_MINUS_INFINITY, 0};
    saw_keys_ = total.sum != 0;
    float share = 1;
    const bool has_own_sink = enabled(Config::kTokenSinks, problem.token_sinks.data) && tile.is_real(query);
    if (has_own_sink || enabled(Config::kSinks, problem.sinks.data)) {
      const float logit = has_own_sink
                              ? *reinterpret_cast<const float*>(tile.address(problem.token_sinks, query))
                              : problem.sinks.at(0, query.head);
      const float sink = logit * kLog2E, max = fmaxf(total.max, sink);
      share = rescale_factor(total.max, max);
      total = {max, total.sum * share + (sink == ATTNGEN_MINUS_INFINITY ? 0.f : rescale_factor(sink, max))};
    }
    normalizer_ = saw_keys_ ? share * tile.v_scale * ptx::reciprocal(total.sum) : 0.f;
    if (Config::kReturnSoftmax != Option::off && writes_softmax && exists_) write_softmax(total);
  }

  DEVICE bool exists() const { return exists_; }
  // What the weighted sum of values must be multiplied by.
  DEVICE float normalizer() const { return normalizer_; }
  // If not, the output is 0, whatever was computed: a padding row may have been computed from NaN.
  DEVICE bool saw_keys() const { return saw_keys_; }

  DEVICE uint32_t pack(float low, float high) const {
    if (!Config::kIs8Bit) return pack_results<Config::kDtype>(low, high);
    return is_bf16() ? ptx::pack<Dtype::bf16>(low, high) : ptx::pack<Dtype::fp16>(low, high);
  }

  // Stores eight channels from `channel` on.
  DEVICE void store(int channel, uint4 pairs) const {
    if (is_wanted(channel)) *reinterpret_cast<uint4*>(out_ + 2 * channel) = pairs;
  }

  DEVICE float to_stored() const {
    return problem_.out_scale ? ptx::rounded_reciprocal(*problem_.out_scale) : 1.f;
  }
  DEVICE void store_fp8(int channel, uint4 pairs, float to_stored) const {
    const uint64_t codes = channels_of(pairs).times(to_stored).to_fp8();
    if (is_wanted(channel)) *reinterpret_cast<uint64_t*>(out_ + channel) = codes;
  }
  // The whole warp calls this, neighbouring lanes with neighbouring channels of one row.
  DEVICE void store_nvfp4(int channel, uint4 pairs, float to_stored) const {
    const Fp4Channels fp4 = channels_of(pairs).times(to_stored).to_nvfp4();
    if (!is_wanted(channel)) return;
    *reinterpret_cast<uint32_t*>(out_ + channel / 2) = fp4.codes;
    if (channel % kFp4BlockChannels == 0) {
      tile_.address(problem_.out_block_scales, query_)[channel / kFp4BlockChannels] = char(fp4.block_scale);
    }
  }

  DEVICE bool is_quantized() const {
    return enabled(Config::kQuantizedOutput, problem_.output_format != OutputFormat::same);
  }
  DEVICE bool is_fp8() const { return problem_.output_format == OutputFormat::fp8; }

 private:
  DEVICE Channels channels_of(uint4 pairs) const {
    const Chunk chunk = {{pairs.x, pairs.y, pairs.z, pairs.w}};
    return is_bf16() ? Channels::from<Dtype::bf16>(chunk) : Channels::from<Dtype::fp16>(chunk);
  }
  DEVICE bool is_wanted(int channel) const { return exists_ && channel < problem_.head_dim.v; }
  DEVICE bool is_bf16() const {
    return (Config::kIs8Bit ? problem_.wide_dtype : Config::kDtype) == Dtype::bf16;
  }

  DEVICE void write_softmax(RowTotal total) const {
    // A bias near the least float overflows in base 2. Its row must not pass for one that saw no key.
    const bool overflows =
        Config::kBias != Option::off && total.max == ATTNGEN_MINUS_INFINITY && total.sum > 0;
    if (problem_.lse.data) {
      *reinterpret_cast<float*>(tile_.address(problem_.lse, query_)) =
          overflows ? -FLT_MAX : (total.max + ptx::log2(total.sum)) * kLn2;
    }
    if (problem_.stats.data) {
      float* stats = reinterpret_cast<float*>(tile_.address(problem_.stats, query_));
      stats[0] = isnan(total.sum) ? total.sum : overflows ? -FLT_MAX : total.max * kLn2;
      stats[1] = total.sum;
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  Query query_;
  bool exists_;
  char* out_ = tile_.address(problem_.out, query_);
  float normalizer_;
  bool saw_keys_;
};

}  // namespace attngen::attention
