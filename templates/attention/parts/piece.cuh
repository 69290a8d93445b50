#pragma once

#include "attention/parts/output.cuh"

namespace attngen::attention {

// Eight channels of a row's result over some of its keys.
struct Piece {
  RowTotal total = {ATTNGEN_MINUS_INFINITY, 0};
  float4 low = {}, high = {};

  DEVICE static Piece load(const float* total, const float* sums) {
    const float2 pair = *reinterpret_cast<const float2*>(total);
    return {
        {pair.x, pair.y}, reinterpret_cast<const float4*>(sums)[0], reinterpret_cast<const float4*>(sums)[1]};
  }

  // All weights are known before any is used, so that the chain of dependent instructions is short.
  template <int kCount>
  DEVICE static Piece join(const Piece (&pieces)[kCount]) {
    Piece joined;
    UNROLL
    for (const Piece& piece : pieces) joined.total.max = fmaxf(joined.total.max, piece.total.max);
    UNROLL
    for (const Piece& piece : pieces) {
      const float weight = rescale_factor(piece.total.max, joined.total.max);
      const auto add = [&](float4& sum, float4 x) {
        sum = {fmaf(x.x, weight, sum.x), fmaf(x.y, weight, sum.y), fmaf(x.z, weight, sum.z),
               fmaf(x.w, weight, sum.w)};
      };
      joined.total.sum = fmaf(piece.total.sum, weight, joined.total.sum);
      add(joined.low, piece.low);
      add(joined.high, piece.high);
    }
    return joined;
  }

  // Joins `load(part)` for every `stride`th part in [first, end), with several loads in flight.
  template <int kLoadsAtOnce, class Load>
  DEVICE static Piece gather(int first, int end, int stride, Load load) {
    Piece joined;
    NO_UNROLL
    for (; first < end; first += kLoadsAtOnce * stride) {
      Piece pieces[kLoadsAtOnce + 1] = {joined};
      UNROLL
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (first + i * stride < end) pieces[i + 1] = load(first + i * stride);
      }
      joined = join(pieces);
    }
    return joined;
  }

  // Of the threads that share a row, one saves its total.
  DEVICE void save(float* row_total, float* sums, bool with_total) const {
    if (with_total) *reinterpret_cast<float2*>(row_total) = {total.max, total.sum};
    reinterpret_cast<float4*>(sums)[0] = low;
    reinterpret_cast<float4*>(sums)[1] = high;
  }

  // For a piece that holds all keys. The whole warp calls this, as for OutputRow::store_nvfp4.
  template <class Config>
  DEVICE void write_output(const Problem& problem, const Tile& tile, int row_in_tile, int channel) const {
    const OutputRow<Config> row(problem, tile, tile.query(row_in_tile), total, channel == 0);
    const auto pack = [&](float a, float b) {
      return row.saw_keys() ? row.pack(a * row.normalizer(), b * row.normalizer()) : 0;
    };
    const uint4 pairs = {pack(low.x, low.y), pack(low.z, low.w), pack(high.x, high.y), pack(high.z, high.w)};
    if (!row.is_quantized()) return row.store(channel, pairs);
    const float to_stored = row.to_stored();
    row.is_fp8() ? row.store_fp8(channel, pairs, to_stored) : row.store_nvfp4(channel, pairs, to_stored);
  }
};

}  // namespace attngen::attention
