// RoPE for one chunk of each of a token's heads. A channel and its partner, (x, y), share an angle:
//   x' = x cos - y sin,   y' = y cos + x sin
#pragma once

#include "cache/append_kv/token.cuh"
#include "device/channels.cuh"

namespace attngen::append_kv {

DEVICE Chunk* exchange_memory() {
  __shared__ Chunk chunks[kPasses * kThreads];
  return chunks;
}

// NeoX pairs channels that different lanes hold, so each warp lays its group out in shared memory.
template <int kSpans>
struct Exchange {
  DEVICE static Chunk* pass(int index) { return exchange_memory() + index * kSpans * kThreads; }
  DEVICE static unsigned own_place(int span) {
    return threadIdx.x + (threadIdx.x / kWarpLanes * (kSpans - 1) + span) * kWarpLanes;
  }

  // The whole warp calls this with every span of a group, before it rotates any.
  template <class Span>
  DEVICE static void publish(const Span (&spans)[kSpans]) {
    __syncwarp();  // the last group has been read
    UNROLL
    for (int i = 0; i < kPasses; ++i)
      pass(i / kSpans)[own_place(i % kSpans)] = spans[i % kSpans].chunks[i / kSpans];
    __syncwarp();
  }
};

template <Dtype kDtype>
class Rotation {
 public:
  // Reads the angles for the channels of this `chunk` of a head. A bad token's are NaN.
  DEVICE void load(const Rope& rope, const Token& token, int chunk) {
    first_channel_ = chunk * Chunk::kChannels;
    if (first_channel_ >= 2 * rope.frequencies) return;
    if (rope.takes_wide_loads) {
      const int position = position_of(rope, token, 0), frequency = rope.frequency_of(first_channel_);
      cos_ = read_wide(rope, rope.cos.at(position, frequency));
      sin_ = read_wide(rope, rope.sin.at(position, frequency));
    } else {
      load_one_by_one(rope, token);
    }
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      if (rope.leads_pair(first_channel_ + i)) sin_.values[i] = -sin_.values[i];
      if (token.is_bad) cos_.values[i] = NAN;
    }
  }

  // For NeoX, the chunks must have been published.
  template <int kCount>
  DEVICE void apply(const Rope& rope, Chunk (&chunks)[kCount], int span) const {
    if (rope.interleaved) {
      UNROLL
      for (Chunk& chunk : chunks) rotate(rope, chunk, interleaved_partners(chunk));
      return;
    }
    using Shared = Exchange<kPasses / kCount>;
    const unsigned own = Shared::own_place(span);
    if (rope.frequencies % Chunk::kChannels == 0) {
      const int other = int(own) + rope.to_partner(first_channel_) / Chunk::kChannels;
      UNROLL
      for (int pass = 0; pass < kCount; ++pass) rotate(rope, chunks[pass], Chunk(Shared::pass(pass)[other]));
    } else {
      UNROLL
      for (int pass = 0; pass < kCount; ++pass)
        rotate(rope, chunks[pass], straddling_partners(rope, Shared::pass(pass), own));
    }
  }

 private:
  DEVICE static int position_of(const Rope& rope, const Token& token, int row) {
    const TokenIndices& given = rope.positions;
    const int64_t position = given.rows.data ? given.at(token.outer, token.inner, row) : token.position;
    return rope.has_position(position) ? int(position) : 0;  // a skipped token may have any
  }

  DEVICE static Channels read_wide(const Rope& rope, const char* angles) {
    if (!rope.interleaved) return *reinterpret_cast<const Channels*>(angles);
    const float4 four = *reinterpret_cast<const float4*>(angles);
    return {{four.x, four.x, four.y, four.y, four.z, four.z, four.w, four.w}};
  }

  DEVICE static float read_one(const Rope& rope, const char* angle) {
    if (rope.is_float32) return *reinterpret_cast<const float*>(angle);
    return ptx::unpack<kDtype>(*reinterpret_cast<const uint16_t*>(angle)).x;
  }

  DEVICE void load_one_by_one(const Rope& rope, const Token& token) {
    // Without sections, the row stride is 0 and all three agree.
    const int time = position_of(rope, token, 0), height = position_of(rope, token, 1),
              width = position_of(rope, token, 2);
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      const int frequency = lesser(rope.frequency_of(first_channel_ + i), rope.frequencies - 1);
      const int row = rope.sections.row_of(frequency);
      const int position = row == 0 ? time : row == 1 ? height : width;
      cos_.values[i] = read_one(rope, rope.cos.at(position, frequency));
      sin_.values[i] = read_one(rope, rope.sin.at(position, frequency));
    }
  }

  DEVICE static Chunk interleaved_partners(Chunk chunk) {
    UNROLL
    for (uint32_t& pair : chunk.words) pair = pair << 16 | pair >> 16;
    return chunk;
  }

  // For NeoX, where the partners of a chunk's channels lie in two chunks.
  DEVICE Chunk straddling_partners(const Rope& rope, const Chunk* pass, unsigned own) const {
    Chunk partners{};
    UNROLL
    for (int i = 0; i < Chunk::kChannels; ++i) {
      const unsigned other = own * Chunk::kChannels + i + rope.to_partner(first_channel_ + i);
      const uint32_t pair = pass[other / Chunk::kChannels].words[other / 2 % Chunk::kWords];
      partners.words[i / 2] |= (pair >> other % 2 * 16 & 0xffff) << i % 2 * 16;
    }
    return partners;
  }

  DEVICE void rotate(const Rope& rope, Chunk& chunk, Chunk partners) const {
    const Channels own = Channels::from<kDtype>(chunk), other = Channels::from<kDtype>(partners);
    Channels rotated;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) {
      // Never fused, so that the bits are those of the reference.
      rotated.values[i] =
          __fadd_rn(__fmul_rn(own.values[i], cos_.values[i]), __fmul_rn(other.values[i], sin_.values[i]));
    }
    const Chunk rounded = rotated.to_chunk<kDtype>();
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i) {
      if (first_channel_ + 2 * i < 2 * rope.frequencies) chunk.words[i] = rounded.words[i];
    }
  }

  int first_channel_ = 0;
  Channels cos_{}, sin_{};  // by channel; the sine is negated for the first of a pair
};

}  // namespace attngen::append_kv
