// What work takes on one of an H100's multiprocessors, in nanoseconds. Only their ratios matter.
#pragma once

#include "attention/prefill/launch.h"
#include "host/device.h"

namespace attngen::agenda {

constexpr float kMemoryBytesPerNs = 3000;  // of the whole card
constexpr float kCopyBytesPerNs = 20;      // read and written, of one multiprocessor among all

// Of a key and its value, as they are stored.
inline float stored_bytes(const attention::Problem& problem) {
  const float channel_bytes = problem.kv_dtype == KvDtype::nvfp4                             ? 9 / 16.f
                              : problem.kv_dtype != KvDtype::same || is_8_bit(problem.dtype) ? 1
                                                                                             : 2;
  return channel_bytes * (problem.head_dim.qk + problem.head_dim.v);
}

// Against a 16-bit kernel that gathers its keys in steps of the usual length.
inline float relative_time(const attention::Problem& problem, const prefill::Tiles& tiles) {
  const bool is_wide = tiles.dim_v > 128, has_short_steps = tiles.keys <= 64;
  if (tiles.uses_tma) return is_8_bit(problem.dtype) ? .72f : is_wide ? .94f : .9f;
  const float look_ups = problem.cache_indirection.data ? 1.9f : 1;
  if (is_8_bit(problem.dtype)) return look_ups * (is_wide ? 1.15f : .95f);
  if (problem.kv_dtype == KvDtype::same)
    return look_ups * (tiles.keys < 64 ? 1.4f : has_short_steps ? 1.25f : 1);
  const float widening = problem.kv_dtype == KvDtype::fp8    ? 1.55f
                         : problem.kv_dtype == KvDtype::int8 ? 1.75f
                                                             : 2.3f;
  return look_ups * widening * (has_short_steps ? 1.1f : 1);
}

inline float prefill_step_ns(const attention::Problem& problem, const prefill::Tiles& tiles) {
  constexpr float kScoreNs = .042f, kChannelNs = .00023f;
  const int channels = (tiles.dim_qk + tiles.dim_v) / prefill::tile_blocks(tiles);
  return tiles.rows * tiles.keys * (kScoreNs + kChannelNs * channels) * relative_time(problem, tiles);
}

// For one query row and one key.
inline float pair_ns(const attention::Problem& problem, const Kernel& kernel) {
  const prefill::Tiles& tiles = prefill::tiles_of(kernel);
  const int blocks = ceil_div<int>(problem.head_dim.v, tiles.dim_v) * prefill::tile_blocks(tiles);
  return prefill_step_ns(problem, tiles) * blocks / (tiles.rows * tiles.keys);
}

// On the SM's largest card, if a request of max_seqlen_q had all the keys that it can.
inline float longest_request_ns(const attention::Problem& problem, float pair_ns, const Target& target) {
  const int keys = lesser(problem.kv_capacity, problem.window_left);
  return pair_ns * keys * problem.max_seqlen_q * problem.heads / largest_card(target.sm).multiprocessors;
}

// Measured on a few multiprocessors, where memory does not hold it back, with a sixth added for when it is
// busy.
inline float decode_key_ns(const attention::Problem& problem, const decode::Tiles& tiles) {
  constexpr float kLeastNs = 8.5f, kChannelNs = .036f, kSecondBandNs = 4;
  const float narrow = greater(kLeastNs, kChannelNs * (tiles.dim_qk + tiles.dim_v));
  const bool is_slow = problem.kv_dtype == KvDtype::nvfp4 || tiles.dim_v > 256;
  return (narrow + (tiles.rows > 16 ? kSecondBandNs : 0)) * (is_slow ? 1.35f : 1);
}

inline float decode_tile_ns(const decode::Tiles& tiles) {
  constexpr float kBandNs = 2800;  // of a block
  return kBandNs * (tiles.rows / 16) / tiles.blocks_per_sm;
}

}  // namespace attngen::agenda
