// Describes a prefill call's tensors to the copy engine. For the host.
#pragma once

#include <limits>
#include <numeric>

#include "attention/prefill/params.h"
#include "device/swizzled_tile.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "host/error.h"

namespace attngen::prefill {

// The copy engine moves 8-bit channels in pairs, so that both widths share one layout.
inline int two_byte_units(const Problem& problem, int channels) {
  return is_8_bit(problem.dtype) ? channels / 2 : channels;
}

// In a relay, each block loads its own half of a tile's queries.
inline int query_box_rows(const Tiles& tiles) { return tiles.relays ? tiles.rows / 2 : tiles.rows; }

// For queries or the output, whose boxes are `box_rows` rows of a tile.
inline TensorMap row_map(const Problem& problem, const Rows& rows, int units, int packed_heads,
                         int box_rows) {
  const int box_heads = lesser(packed_heads, box_rows);
  return driver::tensor_map(
      {rows.data,
       4,
       {uint64_t(units), uint64_t(problem.heads), uint64_t(problem.q_tokens),
        uint64_t(problem.cu_seqlens_q ? 1 : problem.batch)},
       {uint64_t(rows.head_stride), uint64_t(rows.token_stride), uint64_t(rows.outer_stride)},
       {kSlabChannels, uint32_t(box_heads), uint32_t(box_rows / box_heads), 1}});
}

// A warp's 16 rows must make a box.
inline bool has_plain_output(const Problem& problem, int packed_heads) {
  return problem.output_format == attention::OutputFormat::same &&
         (16 % packed_heads == 0 || packed_heads % 16 == 0);
}

inline bool has_short_offsets(const Problem& problem, const Rows& rows) {
  return (problem.kv_outer * rows.outer_stride + problem.kv_tokens * rows.token_stride) / 16 <=
         std::numeric_limits<uint32_t>::max();
}

inline hopper::KeyMap key_map(const Problem& problem, const char* name, Rows rows, int channels, int box) {
  // With no keys every box is out of bounds, but the map still needs an address on the device.
  if (problem.kv_tokens == 0 || problem.kv_outer == 0) rows = {problem.q.data, 0, 0, 0};
  const uint64_t token_stride = rows.token_stride, head_stride = rows.head_stride;
  const uint64_t unit = greater<uint64_t>(std::gcd(token_stride, head_stride), 16);
  const uint64_t units = (problem.kv_tokens * token_stride + (problem.kv_heads - 1) * head_stride) / unit + 1;
  require(units <= std::numeric_limits<int>::max() && token_stride < hopper::rewind_stride(0), name,
          ": a token stride of ", token_stride, " bytes with a head stride of ", head_stride,
          " bytes is too far apart for TMA; pass a contiguous tensor", kLimit);
  const driver::TensorMapShape shape{
      rows.data,
      5,
      {uint64_t(two_byte_units(problem, channels)), hopper::kRowExtent, units,
       uint64_t(greater(problem.kv_outer, 1)), hopper::kRowExtent + 1},
      {token_stride, unit, uint64_t(rows.outer_stride), hopper::rewind_stride(token_stride)},
      {kSlabChannels, uint32_t(box), 1, 1, 1}};
  return {driver::tensor_map(shape), int(token_stride / unit), int(head_stride / unit)};
}

inline hopper::Params hopper_params(const Problem& problem, const Schedule& schedule, const Kernel& kernel) {
  const Tiles& tiles = tiles_of(kernel);
  const int packed = schedule.packed_heads.value;
  hopper::Params params{row_map(problem, problem.q, two_byte_units(problem, problem.head_dim.qk), packed,
                                query_box_rows(tiles)),
                        {},
                        {},
                        {},
                        problem,
                        schedule};
  params.schedule.has_plain_output =
      kernel.backend == Backend::hopper && !is_8_bit(problem.dtype) && has_plain_output(problem, packed);
  params.schedule.has_softmax_ends =
      problem.lse.data || problem.stats.data || problem.sinks.data || problem.token_sinks.data;
  if (params.schedule.has_plain_output)
    params.out = row_map(problem, problem.out, problem.head_dim.v, packed, 16);
  params.schedule.has_short_offsets =
      has_short_offsets(problem, problem.k) && has_short_offsets(problem, problem.v);
  if (tiles.uses_tma) {
    params.k = key_map(problem, "k", problem.k, problem.head_dim.qk, tiles.keys);
    const bool transposed = is_8_bit(problem.dtype) && kernel.backend == Backend::hopper;
    params.v = key_map(problem, "v", problem.v, problem.head_dim.v,
                       transposed ? hopper::keys_of_a_piece(tiles.keys, tiles.dim_v) : tiles.keys);
  }
  return params;
}

}  // namespace attngen::prefill
