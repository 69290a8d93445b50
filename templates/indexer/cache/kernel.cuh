// Quantises rows for the indexer, into a tensor or a cache, and copies them out of a cache.
#pragma once

#include "device/channels.cuh"
#include "device/ragged_search.cuh"
#include "indexer/cache/problem.h"

namespace attngen::index_cache {

constexpr float kLeastMaximum = 1e-4f;  // keeps the scale of a row of zeros positive

// A lane's eight channels, and the whole row's scale.
struct Codes {
  uint64_t values;
  uint32_t scale;
};

// Zeros times a scale that is NaN, in either format.
DEVICE Codes nan_codes() { return {0, ~0u}; }

// Where one row is. Null: nowhere.
struct Place {
  char *values = nullptr, *scale = nullptr;

  DEVICE static Place in(const indexer::Quantized& rows, int outer, int token, int head = 0) {
    return {rows.values.at(outer, token, head), rows.scales.at(outer, token, head)};
  }

  DEVICE Codes load(IndexFormat format, int chunk) const {
    if (!values) return {};
    return {format == IndexFormat::fp4 ? reinterpret_cast<uint32_t*>(values)[chunk]
                                       : reinterpret_cast<uint64_t*>(values)[chunk],
            *reinterpret_cast<uint32_t*>(scale)};
  }

  DEVICE void store(IndexFormat format, int chunk, Codes codes) const {
    if (!values) return;
    if (format == IndexFormat::fp4) {
      reinterpret_cast<uint32_t*>(values)[chunk] = uint32_t(codes.values);
    } else {
      reinterpret_cast<uint64_t*>(values)[chunk] = codes.values;
    }
    if (chunk == 0) *reinterpret_cast<uint32_t*>(scale) = codes.scale;
  }
};

// Of the least power of two that is no smaller.
DEVICE uint32_t exponent_for(float least_scale) {
  return lesser((bit_cast<uint32_t>(least_scale) + 0x7fffff) >> 23, 254u);
}

// scale = max |x| / 448 over the row,   code = e4m3(x / scale)
DEVICE Codes to_fp8(Channels x, bool power_of_two, bool fills_warp) {
  uint32_t largest = bit_cast<uint32_t>(x.largest_magnitude(kRowLanes, kLeastMaximum));
  if (fills_warp) largest = __reduce_max_sync(ptx::kAllLanes, largest);
  float scale = bit_cast<float>(largest) / E4m3::kLargest;
  if (power_of_two && isfinite(scale)) scale = bit_cast<float>(exponent_for(scale) << 23);
  UNROLL
  for (float& value : x.values) value /= scale;
  return {x.to_fp8(), bit_cast<uint32_t>(scale)};
}

// As DeepGEMM rounds: ties go towards zero, and zero has no sign.
DEVICE uint32_t e2m1_code(float x) {
  constexpr float kMidpoints[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5.f};
  uint32_t code = 0;
  UNROLL
  for (const float midpoint : kMidpoints) code += fabsf(x) > midpoint;
  return x < -kMidpoints[0] ? code | 8 : code;
}

// scale = max |x| / 6 over a group, rounded up to a power of two,   code = e2m1(x / scale)
DEVICE Codes to_fp4(const Channels& x, int chunk, bool has_channels) {
  constexpr int kGroupLanes = indexer::kGroupChannels / Channels::kCount;
  const uint32_t exponent = exponent_for(x.largest_magnitude(kGroupLanes, kLeastMaximum) / E2m1::kLargest);
  const float reciprocal = bit_cast<float>((254 - exponent) << 23);
  Codes codes{0, has_channels ? exponent << chunk / kGroupLanes * 8 : 0};
  UNROLL
  for (int i = 0; i < Channels::kCount; ++i) codes.values |= e2m1_code(x.values[i] * reciprocal) << 4 * i;
  UNROLL
  for (int distance = kGroupLanes; distance < kRowLanes; distance *= 2)
    codes.scale |= __shfl_xor_sync(ptx::kAllLanes, codes.scale, distance);
  return codes;
}

DEVICE Channels load(const Problem& problem, const char* row, int chunk) {
  if (problem.is_float32) return reinterpret_cast<const Channels*>(row)[chunk];
  const Chunk stored = reinterpret_cast<const Chunk*>(row)[chunk];
  return problem.dtype == Dtype::fp16 ? Channels::from<Dtype::fp16>(stored)
                                      : Channels::from<Dtype::bf16>(stored);
}

// A bad sequence may hold no row, so the grid's threads share all sequences between them.
DEVICE void check_offsets(const Problem& problem) {
  const Demand demand = problem.task == Task::gather ? Demand::cu_seqlens_k : Demand::cu_seqlens_q;
  NO_UNROLL
  for (int64_t sequence = int64_t{blockIdx.x} * kThreads + threadIdx.x; sequence < problem.batch;
       sequence += int64_t{gridDim.x} * kThreads) {
    const RaggedRows rows = problem.rows_of(int(sequence));
    if (rows.is_bad) problem.alarm.raise(demand, int(sequence), rows.bad_offset);
  }
}

// The whole warp calls this, and searches for each of its rows, one by one. There is at least one sequence.
DEVICE int sequence_of(const Problem& problem, int own_row) {
  int own = 0, found = 0;
  NO_UNROLL
  for (int first_lane = 0; first_lane < kWarpLanes; first_lane += 1 << problem.lane_bits()) {
    const int row = ptx::broadcast(own_row, first_lane);
    if (first_lane == 0 || !surely_holds(problem.rows_of(found), row))
      found = owner_of(problem.cu_seqlens, problem.batch, problem.rows, row);
    if (ptx::lane() >= first_lane) own = found;
  }
  return own;
}

// Finding and checking slots takes registers, which would slow a plain quantize.
template <bool kHasCache>
DEVICE void run(const Problem& problem) {
  const bool gathers = kHasCache && problem.task == Task::gather;
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) >> problem.lane_bits();
  const int chunk = threadIdx.x & ((1 << problem.lane_bits()) - 1);
  const bool has_channels = index < problem.rows && chunk * Channels::kCount < problem.dim;
  const int row = has_channels ? int(index) : 0, head = problem.heads.remainder(row);
  const int outer = problem.tokens.quotient(problem.heads.quotient(row));
  const int token = problem.tokens.remainder(problem.heads.quotient(row));

  const bool reads_x = has_channels && !gathers;
  const Channels x = reads_x ? load(problem, problem.x.at(outer, token, head), chunk) : Channels{};
  Slot slot;
  if (kHasCache && problem.batch > 0) {
    const int sequence = problem.cu_seqlens ? sequence_of(problem, row) : outer;
    if (has_channels) slot = problem.slot_of(row, sequence);
  }
  const Place cached = slot.exists() ? Place::in(problem.cache, slot.page, slot.offset) : Place{};
  const Place packed = has_channels ? Place::in(problem.packed, outer, token, head) : Place{};

  const Codes codes = gathers ? (slot.is_bad() ? nan_codes() : cached.load(problem.format, chunk))
                      : problem.format == IndexFormat::fp4
                          ? to_fp4(x, chunk, has_channels)
                          : to_fp8(x, problem.power_of_two, problem.is_wide());
  (kHasCache && !gathers ? Place{cached} : Place{packed}).store(problem.format, chunk, codes);
  if (kHasCache && problem.cu_seqlens) check_offsets(problem);
}

}  // namespace attngen::index_cache
