// Quantises a tensor by block of tokens or by channel. What each channel needs (K's mean, V's largest
// magnitude) takes two launches before: over parts of each sequence, and then over the parts, in order.
#pragma once

#include "common/channels.cuh"
#include "sage_quantize/problem.h"

namespace attngen::sage_quantize {

constexpr int kRowsInFlight = 4;
constexpr float kLeastMagnitude = 0x1p-24f;  // so that a product of scales stays a normal number

// A NaN wins, and so shows in the scale.
DEVICE float larger_magnitude(float magnitude, float x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(magnitude) : "f"(fabsf(x)));
  return magnitude;
}

// Of values that need no clamping. Adding 1.5 * 2^23 rounds them into the low byte, faster than converting.
DEVICE uint64_t int8_codes(const Channels& x) {
  const auto pair = [&](int i) {
    const auto rounded = [](float value) { return bit_cast<uint32_t>(__fadd_rn(value, 0x1.8p23f)); };
    return ptx::permute_bytes(rounded(x.values[i]), rounded(x.values[i + 1]), 0x40);
  };
  const auto word = [&](int i) { return ptx::permute_bytes(pair(i), pair(i + 2), 0x5410); };
  return word(0) | uint64_t{word(4)} << 32;
}

DEVICE float scale_for(const Job& job, float magnitude) {
  return larger_magnitude(kLeastMagnitude, magnitude) * (job.to_int8 ? 1.f / INT8_MAX : 1 / E4m3::kLargest);
}

DEVICE bool takes_means(const Job& job) { return job.token_scales.data; }

DEVICE float accumulate(const Job& job, float so_far, float x) {
  return takes_means(job) ? so_far + x : larger_magnitude(so_far, x);
}

DEVICE int own_chunk(const Job& job) { return threadIdx.x & ((1 << job.lane_bits) - 1); }

DEVICE bool has_chunk(const Job& job) { return own_chunk(job) * Chunk::kChannels < job.dim; }

// Calls `visit(token, channels)` with this thread's chunk of its share of the tokens.
template <class Visit>
DEVICE void for_own_rows(const Job& job, int sequence, int head, Span span, Visit visit) {
  const int step = blockDim.x >> job.lane_bits;
  NO_UNROLL
  for (int first = span.begin + (threadIdx.x >> job.lane_bits); first < span.end;
       first += kRowsInFlight * step) {
    Chunk rows[kRowsInFlight];
    UNROLL
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int token = lesser(first + i * step, span.end - 1);
      rows[i] = reinterpret_cast<const Chunk*>(job.x.at(sequence, token, head))[own_chunk(job)];
    }
    UNROLL
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i * step >= span.end) break;
      visit(first + i * step,
            job.is_fp16 ? Channels::from<Dtype::fp16>(rows[i]) : Channels::from<Dtype::bf16>(rows[i]));
    }
  }
}

DEVICE void measure_part(const Job& job) {
  __shared__ Channels by_thread[kThreads];
  const int head = blockIdx.x % job.heads, part = blockIdx.x / job.heads % job.parts;
  const int sequence = blockIdx.x / job.heads / job.parts;
  const Span used = job.sequences.used_by(sequence);
  const int length = ceil_div(used.end - used.begin, job.parts), begin = used.begin + part * length;
  Channels own{};
  if (has_chunk(job)) {
    for_own_rows(job, sequence, head, {begin, lesser(begin + length, used.end)}, [&](int, const Channels& x) {
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i) own.values[i] = accumulate(job, own.values[i], x.values[i]);
    });
  }
  by_thread[threadIdx.x] = own;
  __syncthreads();
  const int channel = threadIdx.x;
  if (channel >= job.dim) return;
  float result = 0;
  for (int thread = channel / Channels::kCount; thread < kThreads; thread += 1 << job.lane_bits)
    result = accumulate(job, result, by_thread[thread].values[channel % Channels::kCount]);
  job.partial[((int64_t{sequence} * job.heads + head) * job.parts + part) * job.dim + channel] = result;
}

DEVICE void join_parts(const Job& job) {
  const int head = blockIdx.x % job.heads, sequence = blockIdx.x / job.heads, channel = threadIdx.x;
  const float* partial = job.partial + int64_t{blockIdx.x} * job.parts * job.dim + channel;
  float result = 0;
#pragma unroll 16
  for (int part = 0; part < job.parts; ++part) result = accumulate(job, result, partial[part * job.dim]);
  const Span used = job.sequences.used_by(sequence);
  job.by_channel.row(sequence, head)[channel] =
      takes_means(job) ? result / greater(used.end - used.begin, 1) : scale_for(job, result);
}

// One head's block of tokens, which may span ragged sequences.
class Block {
 public:
  DEVICE explicit Block(const Job& job)
      : job_(job),
        head_(blockIdx.x % job.heads),
        index_(blockIdx.x / job.heads % job.blocks),
        outer_(blockIdx.x / job.heads / job.blocks),
        span_{index_ * job.block_tokens, (index_ + 1) * job.block_tokens} {
    const Sequences& sequences = job.sequences;
    first_sequence_ = sequences.offsets ? sequences.count_before(span_.begin) : outer_;
    end_sequence_ =
        sequences.offsets ? lesser(sequences.count_before(span_.end - 1) + 1, sequences.batch) : outer_ + 1;
  }

  DEVICE void convert_by_channel() const {
    for_sequences([&](int sequence, Span span, Channels factors) {
      UNROLL
      for (float& factor : factors.values) factor = __frcp_rn(factor);
      for_own_rows(job_, sequence, head_, span, [&](int token, Channels x) {
        UNROLL
        for (int i = 0; i < Channels::kCount; ++i) x.values[i] *= factors.values[i];
        store(token, x);
      });
    });
  }

  // Reads the block twice, the second time from the caches.
  DEVICE void convert_whole() const {
    float largest = 0;
    for_smoothed_rows([&](int, const Channels& x) {
      UNROLL
      for (const float value : x.values) largest = larger_magnitude(largest, value);
    });
    const float scale = scale_for(job_, largest_of_all(largest)), factor = __frcp_rn(scale);
    if (threadIdx.x == 0) job_.token_scales.row(outer_, head_)[index_] = scale;
    for_smoothed_rows([&](int token, const Channels& x) { store(token, x.times(factor)); });
  }

 private:
  // Calls `visit(sequence, its tokens in this block, its entries of by_channel or zeros)`.
  template <class Visit>
  DEVICE void for_sequences(Visit visit) const {
    if (!has_chunk(job_)) return;
    NO_UNROLL
    for (int sequence = first_sequence_; sequence < end_sequence_; ++sequence) {
      const Span used = job_.sequences.used_by(sequence);
      Channels entries{};
      if (job_.by_channel.data)
        entries = reinterpret_cast<const Channels*>(job_.by_channel.row(sequence, head_))[own_chunk(job_)];
      visit(sequence, Span{greater(used.begin, span_.begin), lesser(used.end, span_.end)}, entries);
    }
  }

  template <class Visit>
  DEVICE void for_smoothed_rows(Visit visit) const {
    for_sequences([&](int sequence, Span span, const Channels& means) {
      for_own_rows(job_, sequence, head_, span, [&](int token, Channels x) {
        UNROLL
        for (int i = 0; i < Channels::kCount; ++i) x.values[i] -= means.values[i];
        visit(token, x);
      });
    });
  }

  DEVICE static float largest_of_all(float magnitude) {
    __shared__ uint32_t by_warp[kThreads / 32];
    by_warp[threadIdx.x / 32] = __reduce_max_sync(ptx::kAllLanes, bit_cast<uint32_t>(magnitude));
    __syncthreads();
    const uint32_t of_warp = ptx::lane() < blockDim.x / 32 ? by_warp[ptx::lane()] : 0;
    return bit_cast<float>(__reduce_max_sync(ptx::kAllLanes, of_warp));
  }

  DEVICE void store(int token, const Channels& x) const {
    reinterpret_cast<uint64_t*>(job_.out.at(outer_, token, head_))[own_chunk(job_)] =
        job_.to_int8 ? int8_codes(x) : x.to_fp8();
  }

  const Job& job_;
  const int head_, index_, outer_;
  const Span span_;
  int first_sequence_, end_sequence_;
};

DEVICE void convert(const Job& job) {
  const Block block(job);
  job.token_scales.data ? block.convert_whole() : block.convert_by_channel();
}

}  // namespace attngen::sage_quantize
