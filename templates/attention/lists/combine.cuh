// Joins the partial results of a pass, in the order of each list. A thread takes eight channels of a row.
#pragma once

#include "attention/lists/params.h"
#include "attention/parts/piece.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/shared.cuh"

namespace attngen::lists {

using attention::Piece;

constexpr Divisor kOne = Divisor::of(1);

// One of the entries that a row's threads share out, if an earlier one is the same, or else -1.
DEVICE int repeated_block(const int32_t* list, int length, uint32_t blocks) {
  int repeated = -1;
  NO_UNROLL
  for (int i = threadIdx.x % kRowThreads; i < length; i += kRowThreads) {
    const int block = list[i];
#pragma unroll 4
    for (int earlier = 0; earlier < i; ++earlier) {
      if (list[earlier] == block && uint32_t(block) < blocks) repeated = block;
    }
  }
  return repeated;
}

// They travel while the row's request and list are found.
DEVICE void prefetch_entries(const Inversion& inversion, int first_row) {
  constexpr int kLineBytes = 128;
  const int entry = threadIdx.x % kRowThreads;
  if (entry >= inversion.length.value) return;
  const int row = first_row + entry * inversion.group.value, bytes = 2 * inversion.channels;
  ptx::prefetch_to_l2(inversion.totals + 2 * row);
  ptx::prefetch_to_l2(inversion.means + int64_t{row} * bytes);
  if (bytes > kLineBytes) ptx::prefetch_to_l2(inversion.means + int64_t{row} * bytes + kLineBytes);
}

// `first_row` is the partial result of the list's first entry. The channels are in their stored order.
template <Dtype kDtype>
DEVICE Piece joined_entries(const Inversion& inversion, const int32_t* list, int length, uint32_t blocks,
                            int first_row) {
  constexpr int kLoadsAtOnce = 8;
  const int chunk = lesser<int>(threadIdx.x % kRowThreads, inversion.channels / 8 - 1);
  RowTotal joined = {ATTNGEN_MINUS_INFINITY, 0};
  float sums[8] = {};
  NO_UNROLL
  for (int first = 0; first < length; first += kLoadsAtOnce) {
    float2 totals[kLoadsAtOnce];
    uint4 means[kLoadsAtOnce];
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const bool is_listed = first + i < length && uint32_t(list[first + i]) < blocks;
      const int row = first_row + (first + i) * inversion.group.value;
      const char* stored = inversion.means + int64_t{row} * (2 * inversion.channels);
      totals[i] = is_listed ? reinterpret_cast<const float2*>(inversion.totals)[row]
                            : float2{ATTNGEN_MINUS_INFINITY, 0};
      means[i] = is_listed ? __ldcg(reinterpret_cast<const uint4*>(stored) + chunk) : uint4{};
    }
    float max = joined.max;
    UNROLL
    for (const float2& total : totals) max = fmaxf(max, total.x);
    const float factor = rescale_factor(joined.max, max);
    joined = {max, joined.sum * factor};
    UNROLL
    for (float& sum : sums) sum *= factor;
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const float weight = totals[i].y * rescale_factor(totals[i].x, max);
      const uint32_t pairs[] = {means[i].x, means[i].y, means[i].z, means[i].w};
      joined.sum += weight;
      UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float2 two = ptx::unpack<kDtype>(pairs[pair]);
        sums[2 * pair] = fmaf(two.x, weight, sums[2 * pair]);
        sums[2 * pair + 1] = fmaf(two.y, weight, sums[2 * pair + 1]);
      }
    }
  }
  return {joined, {sums[0], sums[1], sums[2], sums[3]}, {sums[4], sums[5], sums[6], sums[7]}};
}

// Of 32 channels, a lane has stored two in each eight, and is to write eight in a row.
DEVICE void put_channels_in_order(Piece& piece) {
  const auto transpose = [](float& a, float& b, float& c, float& d) {
    uint32_t words[] = {__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d)};
    ptx::quad_transpose(words);
    a = __uint_as_float(words[0]), b = __uint_as_float(words[1]);
    c = __uint_as_float(words[2]), d = __uint_as_float(words[3]);
  };
  transpose(piece.low.x, piece.low.z, piece.high.x, piece.high.z);
  transpose(piece.low.y, piece.low.w, piece.high.y, piece.high.w);
}

template <class Config>
DEVICE void combine(const Params& params) {
  const Problem& problem = params.problem;
  const Inversion& inversion = params.inversion;
  const int row = blockIdx.x * (kThreads / kRowThreads) + threadIdx.x / kRowThreads;
  const int list_index = inversion.group.quotient(row),
            in_window = inversion.window_tokens.remainder(list_index);
  const int head_of_pass = inversion.window_tokens.quotient(list_index);
  const int kv_head = lesser(params.first_kv_head + head_of_pass, problem.kv_heads - 1);
  const int flat_token = params.window * inversion.window_tokens.value + in_window;
  const bool is_in_pass = head_of_pass < inversion.pass_heads.value &&
                          params.first_kv_head + head_of_pass == kv_head && flat_token < inversion.tokens;
  const int first_row = inversion.first_row(kv_head) + inversion.group.remainder(row) +
                        in_window * inversion.length.value * inversion.group.value;
  ptx::follow_previous_kernel();
  if (is_in_pass) prefetch_entries(inversion, first_row);

  // A tile of this row alone, or of none.
  const int owner = is_in_pass ? inversion.owners[flat_token] : 0;
  Tile tile{attention::sequence_at(problem, greater(owner - 1, 0)), kv_head,
            kv_head * inversion.group.value + inversion.group.remainder(row)};
  if (owner == 0) tile.sequence.q_rows = tile.sequence.q_len = 0;
  const int token = owner ? flat_token - first_token_of(problem, tile.sequence) : 0;
  tile.first_row = token, tile.packed_heads = {kOne.value, kOne.multiplier, kOne.shift};
  tile.read_scales<Config>(problem);

  const int32_t* list = list_of(problem, tile.sequence, token, kv_head);
  const int length = token < tile.sequence.q_len ? inversion.length.value : 0;
  const uint32_t blocks = block_count(problem, tile.sequence);
  Piece piece = joined_entries<Config::kDtype>(inversion, list, length, blocks, first_row);
  const int repeated = ptx::reduce_lanes<kRowThreads>(repeated_block(list, length, blocks), greater<int>);
  if (repeated >= 0) {
    if (threadIdx.x % kRowThreads == 0) problem.alarm.raise(Demand::query_key_blocks, owner - 1, repeated);
    tile.spoil();
  }
  piece.total = attention::spoiled_with(tile, piece.total);
  put_channels_in_order(piece);
  piece.write_output<Config>(problem, tile, 0, threadIdx.x % kRowThreads * 8);
}

}  // namespace attngen::lists
