// What is done to a pooled row in shared memory: the norm, RoPE and the write to the cache.
#pragma once

#include "device/ptx/shared.cuh"
#include "indexer/cache/kernel.cuh"
#include "mla/cache/v4_row.cuh"
#include "pooling/problem.h"

namespace attngen::pooling {

DEVICE void store_chunk(char* row, int chunk, const Channels& channels, Element element) {
  if (element == Element::fp32) {
    reinterpret_cast<Channels*>(row)[chunk] = channels;
  } else {
    reinterpret_cast<Chunk*>(row)[chunk] =
        element == Element::fp16 ? channels.to_chunk<Dtype::fp16>() : channels.to_chunk<Dtype::bf16>();
  }
}

struct Row {
  alignas(16) float channels[kMostDim];
  float weights[kMostDim], cos[kMostDim / 2], sin[kMostDim / 2];

  // Starts to copy all but the channels, so that `finish` waits for no memory. The whole block calls this.
  DEVICE void fetch(const Problem& problem, int group) {
    const auto copy = [](float& target, const void* source) {
      ptx::copy_word_async(ptx::shared_address(&target), source, sizeof(float));
    };
    if (problem.norm_weight) {
#pragma unroll 4
      for (int i = threadIdx.x; i < problem.dim; i += blockDim.x) copy(weights[i], problem.norm_weight + i);
    }
    NO_UNROLL
    for (int i = threadIdx.x; i < problem.rope.frequencies; i += blockDim.x) {
      copy(cos[i], problem.rope.cos.at(group * problem.ratio.value, i, 0));
      copy(sin[i], problem.rope.sin.at(group * problem.ratio.value, i, 0));
    }
  }

  // 1 / sqrt(mean(x²) + eps). The whole warp calls this.
  DEVICE float norm_factor(const Problem& problem) const {
    if (!problem.norm_eps) return 1;
    float squares = 0;
    UNROLL
    for (int first = 0; first < kMostDim; first += kWarpLanes * kQuadChannels) {
      const int channel = first + ptx::lane() * kQuadChannels;
      const float4 x =
          channel < problem.dim ? *reinterpret_cast<const float4*>(channels + channel) : float4{};
      squares += fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w);
    }
    squares = ptx::reduce_lanes<kWarpLanes>(squares, [](float a, float b) { return a + b; });
    return rsqrtf(fmaf(squares, ptx::rounded_reciprocal(problem.dim), problem.norm_eps));
  }

  DEVICE float normalized(const Problem& problem, int channel, float factor) const {
    const float weight = weights[channel];
    return channels[channel] * factor * (problem.norm_weight ? weight : 1.f);
  }

  // x' = x cos - y sin,   y' = y cos + x sin
  DEVICE float rotated(const Problem& problem, int channel, float own, float factor) const {
    const Rope& rope = problem.rope;
    const int place = channel - rope.start, distance = rope.interleaved ? 1 : rope.frequencies;
    const bool turns = uint32_t(place) < uint32_t(2 * rope.frequencies);
    const bool is_second = rope.interleaved ? place & 1 : place >= distance;
    const int frequency = !turns ? 0 : rope.interleaved ? place >> 1 : place - is_second * distance;
    const float other = normalized(problem,
                                   !turns      ? channel
                                   : is_second ? channel - distance
                                               : channel + distance,
                                   factor);
    return turns ? own * cos[frequency] + (is_second ? other : -other) * sin[frequency] : own;
  }
};

// A quantised row is rounded to bf16 first, as the models' own kernels do. The whole warp calls this.
DEVICE void write_chunk(const Problem& problem, Slot slot, int chunk, const Channels& channels, bool exists) {
  const Cache& cache = problem.cache;
  if (cache.format == Format::index) {
    const Channels x = Channels::from<Dtype::bf16>(channels.to_chunk<Dtype::bf16>());
    const index_cache::Codes codes = cache.index_format == IndexFormat::fp4
                                         ? index_cache::to_fp4(x, chunk, exists)
                                         : index_cache::to_fp8(x, cache.power_of_two, /*fills_warp=*/true);
    if (exists)
      index_cache::Place::in(cache.index_rows, slot.page, slot.offset)
          .store(cache.index_format, chunk, codes);
  } else if (cache.format == Format::v4) {
    mla::V4Row(cache.v4_rows, slot).store(chunk, channels, exists);
  } else if (exists) {
    store_chunk(cache.rows.at(slot.page, slot.offset, 0), chunk, channels,
                cache.format == Format::fp16 ? Element::fp16 : Element::bf16);
  }
}

DEVICE void finish_chunk(const Problem& problem, Slot slot, const Row& row, int chunk, float factor,
                         char* out) {
  const int first = chunk * Channels::kCount;
  const bool exists = first < problem.dim;
  Channels channels{};
  if (exists) {
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i)
      channels.values[i] = row.normalized(problem, first + i, factor);
    if (out) store_chunk(out, chunk, channels, problem.element);
  }
  const Rope& rope = problem.rope;
  const int place = first - rope.start;
  const bool rotates = -Channels::kCount < place && place < 2 * rope.frequencies && exists;
  if (rotates && rope.interleaved && place % 2 == 0) {  // each pair lies within a chunk
    UNROLL
    for (int i = 0; i < Channels::kCount; i += 2) {
      const uint32_t frequency = (place + i) >> 1;
      const bool turns = frequency < uint32_t(rope.frequencies);
      const float cos = row.cos[turns ? frequency : 0], sin = row.sin[turns ? frequency : 0];
      const float x = channels.values[i], y = channels.values[i + 1];
      channels.values[i] = turns ? x * cos - y * sin : x;
      channels.values[i + 1] = turns ? y * cos + x * sin : y;
    }
  } else if (rotates) {
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i)
      channels.values[i] = row.rotated(problem, first + i, channels.values[i], factor);
  }
  if (slot.exists()) write_chunk(problem, slot, chunk, channels, exists);
}

// A thread takes a chunk at a time, and whole warps call this. `out` is null, or the row of the group's last
// token.
DEVICE void finish(const Problem& problem, Slot slot, const Row& row, char* out) {
  const float factor = row.norm_factor(problem);
  NO_UNROLL
  for (int chunk = threadIdx.x; (chunk - ptx::lane()) * Channels::kCount < problem.dim; chunk += blockDim.x)
    finish_chunk(problem, slot, row, chunk, factor, out);
}

}  // namespace attngen::pooling
