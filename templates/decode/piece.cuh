#pragma once

#include "attention/output.cuh"
#include "decode/params.h"

namespace attngen::decode {

// Eight channels of a row's result over some of its keys.
struct Piece {
  attention::RowTotal total = {ATTNGEN_MINUS_INFINITY, 0};
  float4 low = {}, high = {};

  DEVICE static Piece load(const float* total, const float* sums) {
    const float2 pair = *reinterpret_cast<const float2*>(total);
    return {
        {pair.x, pair.y}, reinterpret_cast<const float4*>(sums)[0], reinterpret_cast<const float4*>(sums)[1]};
  }

  DEVICE void absorb(const Piece& other) {
    const float top = fmaxf(total.top, other.total.top);
    const float mine = attention::rebase(total.top, top), theirs = attention::rebase(other.total.top, top);
    const auto mix = [&](float4 a, float4 b) {
      return float4{a.x * mine + b.x * theirs, a.y * mine + b.y * theirs, a.z * mine + b.z * theirs,
                    a.w * mine + b.w * theirs};
    };
    *this = {{top, total.sum * mine + other.total.sum * theirs}, mix(low, other.low), mix(high, other.high)};
  }

  DEVICE void save(const Partials& partials, int64_t row_index, int channel) const {
    if (channel == 0) reinterpret_cast<float2*>(partials.totals)[row_index] = {total.top, total.sum};
    float4* sums = reinterpret_cast<float4*>(partials.sums + row_index * partials.channels + channel);
    sums[0] = low;
    sums[1] = high;
  }

  // For a piece that has absorbed all keys. The whole warp calls this, as for OutputRow::store.
  template <class Config>
  DEVICE void write_output(const Problem& problem, const Tile& tile, int row_in_tile, int channel) const {
    const attention::OutputRow<Config> row(problem, tile, tile.query(row_in_tile), total, channel == 0);
    const auto pack = [&](float a, float b) {
      return row.saw_keys() ? row.pack(a * row.normalizer(), b * row.normalizer()) : 0;
    };
    const uint4 pairs = {pack(low.x, low.y), pack(low.z, low.w), pack(high.x, high.y), pack(high.z, high.w)};
    row.is_quantized() ? row.template store<true>(channel, pairs) : row.template store<false>(channel, pairs);
  }
};

// The rows of a tile that belong to the request.
DEVICE int live_rows(const Tile& tile, int tile_rows) {
  return lesser(tile.sequence.q_rows * tile.packed_heads.value - tile.first_row, tile_rows);
}

}  // namespace attngen::decode
