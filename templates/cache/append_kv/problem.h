// One checked append_kv call, as its kernel receives it.
//
// A warp's lanes lie along the channels of a few heads, a 16-byte chunk each:
//   span   one such load by the warp
//   pass   the spans that cover those heads: one, or kWideSpans if a head is wider than a span
//   group  the passes whose loads are in flight together, all of Q, of K or of V
// A warp takes all of a token's groups, which then share its slot and angles; or, where there are too few
// tokens to fill the card, some of them.
#pragma once

#include <cstdint>

#include "device/chunk.h"
#include "device/options.h"
#include "device/page_map.h"

namespace attngen::append_kv {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kPasses = 4;  // of a group, if each is one span
constexpr int kWideSpans = 2;
constexpr int kMaxChunks = kWideSpans * kWarpLanes;  // of one head
constexpr int kBlocksPerSm = 6;  // up to 48 KB of loads in flight, and room for 80 registers

// An int32 or int64 for each token, in up to three rows. Strides are in bytes.
struct TokenIndices {
  Rows rows;  // the head axis picks the row
  bool is_wide;

  HOST_DEVICE int64_t at(int outer, int token, int row = 0) const {
    const char* index = rows.at(outer, token, row);
    return is_wide ? *reinterpret_cast<const int64_t*>(index) : *reinterpret_cast<const int32_t*>(index);
  }
};

// Cosines or sines, by position and frequency. Strides are in bytes.
struct AngleTable {
  const char* data;
  int64_t position_stride, frequency_stride;

  HOST_DEVICE const char* at(int position, int frequency) const {
    return data + position * position_stride + frequency * frequency_stride;
  }
};

// mRoPE: which of a token's three positions (time, height, width) each frequency takes.
struct Sections {
  int time, height, width;  // counts of frequencies
  bool interleaved;

  HOST_DEVICE int row_of(int frequency) const {
    if (!interleaved) return frequency < time ? 0 : frequency < time + height ? 1 : 2;
    const int row = frequency % 3;
    return frequency / 3 < (row == 1 ? height : width) ? row : 0;
  }
};

struct Rope {
  AngleTable cos, sin;
  int length, frequencies;  // of each table
  bool is_float32;          // else in the inputs' dtype
  bool interleaved;         // GPT-J pairs neighbours; NeoX pairs channels that lie `frequencies` apart
  bool takes_wide_loads;    // each chunk's angles are whole, aligned float4s of one position
  TokenIndices positions;   // absent: a token's place in its sequence
  Sections sections;
  bool has_sections;  // and so three rows of positions

  HOST_DEVICE bool has_position(int64_t position) const { return uint64_t(position) < uint64_t(length); }
  HOST_DEVICE bool leads_pair(int channel) const {
    return interleaved ? channel % 2 == 0 : channel < frequencies;
  }
  HOST_DEVICE int frequency_of(int channel) const {
    return interleaved ? channel / 2 : channel < frequencies ? channel : channel - frequencies;
  }
  // The distance from a channel to the other of its NeoX pair; 0 if it does not rotate.
  HOST_DEVICE int to_partner(int channel) const {
    return channel < frequencies ? frequencies : channel < 2 * frequencies ? -frequencies : 0;
  }
};

// The RMS norm of each head.
struct Norm {
  const void* weights;  // [dim], or null
  float eps;            // 0: no norm
  float inverse_dim;
  bool has_float32_weights;  // else they are in the inputs' dtype
};

// The way of one of Q, K and V through the kernel.
struct Transfer {
  Rows source, destination, block_scales;
  PerHead scale;
  KvDtype format;
  bool is_e5m2;  // else FP8 is e4m3
  bool rotates, is_cached;
  int heads;
  Divisor chunks;      // of one head
  int heads_per_pass;  // as many as fit across its spans
  int first_group;     // among those of one token
  Norm norm;
};

enum { kQueries, kKeys, kValues };

struct Problem {
  Dtype dtype;
  Transfer transfers[3];  // an absent one has no heads
  int spans;              // of a pass: 1 or kWideSpans
  int groups, groups_per_warp;
  Divisor warps_per_token;

  int rows;        // tokens in all
  Divisor tokens;  // the size of the token axis: of one sequence, or of all if ragged
  int batch;
  const int32_t *cu_seqlens, *q_lens, *kv_lens;
  int32_t* kv_lens_out;  // if given, kv_lens leaves out the new tokens, and there may be no page table

  PageMap page_map;
  TokenIndices slot_mapping;  // takes the place of the page table and kv_lens
  Rope rope;
  bool tokens_are_requests;  // for reports: nothing says which sequence a token belongs to
  Alarm alarm;

  HOST_DEVICE const Transfer& transfer_of(int group) const {
    return transfers[(group >= transfers[kKeys].first_group) + (group >= transfers[kValues].first_group)];
  }
};

// Spreads each token's groups over several warps until the grid fills the card twice. Gives the grid's size.
inline unsigned deal_groups(Problem& problem, int multiprocessors) {
  const int wanted_warps = 2 * multiprocessors * kBlocksPerSm * kWarps;
  problem.groups_per_warp = ceil_div(problem.groups, greater(wanted_warps / problem.rows, 1));
  problem.warps_per_token = Divisor::of(ceil_div(problem.groups, problem.groups_per_warp));
  return ceil_div(problem.rows * problem.warps_per_token.value, kWarps);
}

}  // namespace attngen::append_kv
