// The RMS norm of each head of a group:  x' = x / sqrt(mean(x²) + eps) * weight
// Its steps and their order are those of the reference, and so are its bits.
#pragma once

#include "cache/append_kv/group.cuh"
#include "cache/append_kv/rotation.cuh"

namespace attngen::append_kv {

template <Dtype kDtype, int kSpans>
class Normalization {
  using Span = Group<kDtype, kSpans>;
  using Shared = Exchange<kSpans>;

 public:
  // The whole warp calls this with every span of a group.
  DEVICE static void apply(const Norm& norm, Span (&spans)[kSpans]) {
    __syncwarp();  // the last group has been read
    UNROLL
    for (int span = 0; span < kSpans; ++span) Shared::pass(0)[Shared::own_place(span)] = squares(spans[span]);
    __syncwarp();
    UNROLL
    for (int span = 0; span < kSpans; ++span) {
      if (spans[span].chunk_index() < kMaxChunks) scale(norm, spans[span], Shared::own_place(span));
    }
  }

 private:
  // A word for each pass: the sum of the squares of this lane's channels.
  DEVICE static Chunk squares(const Span& span) {
    static_assert(Span::kPasses <= Chunk::kWords);
    Chunk sums{};
    UNROLL
    for (int pass = 0; pass < Span::kPasses; ++pass) {
      const Channels channels = Channels::from<kDtype>(span.chunks[pass]);
      float sum = 0;
      UNROLL
      for (const float value : channels.values) sum = fmaf(value, value, sum);
      sums.words[pass] = bit_cast<uint32_t>(sum);
    }
    return sums;
  }

  DEVICE static Channels read_weights(const Norm& norm, int chunk) {
    if (!norm.weights) return {{1, 1, 1, 1, 1, 1, 1, 1}};
    if (norm.has_float32_weights) return static_cast<const Channels*>(norm.weights)[chunk];
    return Channels::from<kDtype>(Chunk(static_cast<const Chunk*>(norm.weights)[chunk]));
  }

  DEVICE static void scale(const Norm& norm, Span& span, unsigned own_place) {
    const Channels weights = read_weights(norm, span.chunk_index());
    const Chunk* head = Shared::pass(0) + (own_place - span.chunk_index());
    float totals[Span::kPasses] = {};
    for (int chunk = 0; chunk < span.transfer().chunks.value; ++chunk) {
      const Chunk sums = head[chunk];
      UNROLL
      for (int pass = 0; pass < Span::kPasses; ++pass) totals[pass] += bit_cast<float>(sums.words[pass]);
    }
    UNROLL
    for (int pass = 0; pass < Span::kPasses; ++pass) {
      const float factor = __frsqrt_rn(__fadd_rn(__fmul_rn(totals[pass], norm.inverse_dim), norm.eps));
      Channels normed = Channels::from<kDtype>(span.chunks[pass]).times(factor);
      // Models multiply by the weights in the weights' own dtype.
      if (!norm.has_float32_weights) normed = Channels::from<kDtype>(normed.to_chunk<kDtype>());
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i) normed.values[i] *= weights.values[i];
      span.chunks[pass] = normed.to_chunk<kDtype>();
    }
  }
};

}  // namespace attngen::append_kv
