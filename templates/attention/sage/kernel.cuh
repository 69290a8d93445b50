// Quantises a tensor by block of tokens or by channel. What each channel needs (K's mean, V's largest
// magnitude) takes two launches before: over parts of each sequence, and then over the parts, in order.
#pragma once

#include "attention/sage/problem.h"
#include "device/channels.cuh"
#include "device/ragged_search.cuh"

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
  const int stride = blockDim.x >> job.lane_bits;
  NO_UNROLL
  for (int first = span.begin + (threadIdx.x >> job.lane_bits); first < span.end;
       first += kRowsInFlight * stride) {
    Chunk rows[kRowsInFlight];
    UNROLL
    for (int i = 0; i < kRowsInFlight; ++i) {
      const int token = lesser(first + i * stride, span.end - 1);
      rows[i] = reinterpret_cast<const Chunk*>(job.x.at(sequence, token, head))[own_chunk(job)];
    }
    UNROLL
    for (int i = 0; i < kRowsInFlight; ++i) {
      if (first + i * stride >= span.end) break;
      visit(first + i * stride,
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
  float& entry = job.by_channel.row(sequence, head)[channel];
  if (takes_means(job)) {
    const Span used = job.sequences.used_by(sequence);
    entry = result / greater(used.end - used.begin, 1);
    return;
  }
  const Usage verdict = verdict_on(job.queries, job.sequences, sequence);
  const bool is_bad = verdict.unmet != Demand::met;
  entry = is_bad ? NAN : scale_for(job, result);
  if (is_bad && head == 0 && channel == 0) job.alarm.raise(verdict.unmet, sequence, verdict.bad_value);
}

// One head's block of a sequence's rows, or of rows that no sequence has. Those not in use become 0.
class Block {
 public:
  static constexpr int kNoSequence = -1;

  DEVICE Block(const Job& job, int head, int sequence, Span span)
      : job_(job), head_(head), sequence_(greater(sequence, 0)), span_(span) {
    const Span used = sequence == kNoSequence ? Span{} : job.sequences.used_by(sequence);
    used_.begin = clamp(used.begin, span.begin, span.end);
    used_.end = clamp(used.end, used_.begin, span.end);
  }

  // All threads call this. `index` is the block's place among a batched sequence's.
  DEVICE void convert(int index) const {
    job_.token_scales.data ? convert_whole(index) : convert_by_channel();
    clear({span_.begin, used_.begin});
    clear({used_.end, span_.end});
  }

 private:
  DEVICE void convert_by_channel() const {
    if (!has_work()) return;
    Channels factors = own_entries();
    UNROLL
    for (float& factor : factors.values) factor = __frcp_rn(factor);
    for_own_rows(job_, sequence_, head_, used_, [&](int token, Channels x) {
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i) x.values[i] *= factors.values[i];
      store(token, x);
    });
  }

  // Reads the block twice, the second time from the caches.
  DEVICE void convert_whole(int index) const {
    float largest = 0;
    for_smoothed_rows([&](int, const Channels& x) {
      UNROLL
      for (const float value : x.values) largest = larger_magnitude(largest, value);
    });
    const float scale = scale_for(job_, largest_of_all(largest)), factor = __frcp_rn(scale);
    const Span columns = job_.sequences.offsets ? span_ : Span{index, index + 1};
    NO_UNROLL
    for (int column = columns.begin + threadIdx.x; column < columns.end; column += blockDim.x)
      job_.token_scales.row(sequence_, head_)[column] = scale;
    for_smoothed_rows([&](int token, const Channels& x) { store(token, x.times(factor)); });
  }

  DEVICE bool has_work() const { return has_chunk(job_) && used_.begin < used_.end; }

  DEVICE Channels own_entries() const {
    return reinterpret_cast<const Channels*>(job_.by_channel.row(sequence_, head_))[own_chunk(job_)];
  }

  template <class Visit>
  DEVICE void for_smoothed_rows(Visit visit) const {
    if (!has_work()) return;
    Channels means{};
    if (job_.by_channel.data) means = own_entries();
    for_own_rows(job_, sequence_, head_, used_, [&](int token, Channels x) {
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i) x.values[i] -= means.values[i];
      visit(token, x);
    });
  }

  DEVICE static float largest_of_all(float magnitude) {
    __shared__ uint32_t by_warp[kThreads / 32];
    by_warp[threadIdx.x / 32] = __reduce_max_sync(ptx::kAllLanes, bit_cast<uint32_t>(magnitude));
    __syncthreads();
    const uint32_t of_warp = ptx::lane() < blockDim.x / 32 ? by_warp[ptx::lane()] : 0;
    return bit_cast<float>(__reduce_max_sync(ptx::kAllLanes, of_warp));
  }

  DEVICE uint64_t& own_codes(int token) const {
    return reinterpret_cast<uint64_t*>(job_.out.at(sequence_, token, head_))[own_chunk(job_)];
  }

  DEVICE void store(int token, const Channels& x) const {
    own_codes(token) = job_.to_int8 ? int8_codes(x) : x.to_fp8();
  }

  DEVICE void clear(Span span) const {
    if (!has_chunk(job_)) return;
    NO_UNROLL
    for (int token = span.begin + (threadIdx.x >> job_.lane_bits); token < span.end;
         token += blockDim.x >> job_.lane_bits)
      own_codes(token) = 0;
  }

  const Job& job_;
  const int head_, sequence_;
  const Span span_;
  Span used_;
};

// A ragged sequence's rows, or rows that no sequence with good offsets has.
struct Stretch {
  int sequence;
  Span rows;

  // The one that holds `row`. The whole warp calls this, and gets one answer.
  DEVICE static Stretch at(const Sequences& sequences, int row) {
    if (sequences.batch == 0) return {Block::kNoSequence, {row, sequences.tokens}};
    int sequence = likely_owner(sequences.offsets, sequences.batch, row);
    RaggedRows rows = sequences.rows_of(sequence);
    if (rows.is_bad || !holds(rows, row)) {
      const int next = next_held(sequences, row);
      if (next > row) return {Block::kNoSequence, {row, next}};
      sequence = owner_by_scan(sequences.offsets, sequences.batch, sequences.tokens, row);
      rows = sequences.rows_of(sequence);
    }
    return {sequence, {rows.first, rows.first + rows.count}};
  }

 private:
  // The first row from `row` on that a sequence with good offsets has, or else the tensor's end.
  DEVICE static int next_held(const Sequences& sequences, int row) {
    int next = sequences.tokens;
    NO_UNROLL
    for (uint32_t sequence = ptx::lane(); sequence < uint32_t(sequences.batch); sequence += kWarpLanes) {
      const RaggedRows rows = sequences.rows_of(int(sequence));
      if (!rows.is_bad && rows.count > 0 && rows.first + rows.count > row)
        next = lesser(next, greater(rows.first, row));
    }
    return __reduce_min_sync(ptx::kAllLanes, next);
  }
};

// The grid cuts the token axis into pieces of a block's length. These are the blocks of a batched tensor.
struct Piece {
  int head, index, outer;
  Span span;

  DEVICE explicit Piece(const Job& job)
      : head(blockIdx.x % job.heads),
        index(blockIdx.x / job.heads % job.blocks),
        outer(blockIdx.x / job.heads / job.blocks),
        span{index * job.block_tokens, lesser((index + 1) * job.block_tokens, job.sequences.tokens)} {}
};

DEVICE void convert_batched(const Job& job) {
  const Piece piece(job);
  Block(job, piece.head, piece.outer, piece.span).convert(piece.index);
}

// Takes the blocks that start in its piece: at most one of each sequence.
DEVICE void convert_ragged(const Job& job) {
  const Piece piece(job);
  NO_UNROLL
  for (int row = piece.span.begin; row < piece.span.end;) {
    const Stretch stretch = Stretch::at(job.sequences, row);
    const int begin = stretch.rows.begin + round_up(row - stretch.rows.begin, job.block_tokens);
    const int end = stretch.sequence == Block::kNoSequence ? piece.span.end : begin + job.block_tokens;
    row = stretch.rows.end;
    if (begin >= lesser(row, piece.span.end)) continue;
    Block(job, piece.head, stretch.sequence, {begin, lesser(end, row)}).convert(0);
    __syncthreads();  // the next block's largest magnitudes take the place of this one's
  }
}

}  // namespace attngen::sage_quantize
