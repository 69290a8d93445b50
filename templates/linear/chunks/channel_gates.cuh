// Prepares a chunk of Kimi Delta Attention. Each channel has its own decay, so the tiles take the decays:
// first those within a band, and then those of the bands between.
#pragma once

#include "linear/chunks/bounded_decays.cuh"
#include "linear/chunks/inverse.cuh"
#include "linear/chunks/norms.cuh"

namespace attngen::linear::chunks {

template <class Config>
class ChannelGatePreparer {
 public:
  DEVICE static void prepare(const Params& params, const Stage<Config>& stage) {
    const Problem& problem = params.problem;
    if (levels_keys<Config>(problem)) level_keys(stage);
    if (problem.normalises) {
      const float2 q = sums_of_squares(stage, stage.kQ), k = sums_of_squares(stage, stage.kK);
      note_query_norms(stage, q, problem.scale), note_key_norms(stage, k);
    }
    __syncwarp();
    Block p, l;
    if (kDtype == Dtype::bf16 && BoundedBandProducts::serves(problem.gates)) {
      decay_within_band<BoundedBandProducts>(problem.gates, stage, p, l);
    } else {
      decay_within_band<BandProducts<kDtype>>(problem.gates, stage, p, l);
    }
    join_bands(stage.unhoisted(stage.factors.span.count), p, l);
  }

 private:
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kSlices = kPanelChannels / kSliceChannels;

  // Which four channels a lane has in a slice. Four neighbouring rows then use different banks.
  DEVICE static int quarter_of(Seat seat, int slice) {
    return slice / 4 * 16 + slice % 4 * 2 + seat.lane() / 2 % 2 * 8 + seat.lane() % 2;
  }
  DEVICE static uint2& four_at(const Stage<Config>& stage, int tile, int half, int quarter) {
    return (&stage.template at<uint2>(tile, stage.row(half), quarter / 2))[quarter % 2];
  }

  // Four for each of the lane's two rows.
  DEVICE static void find_log_decays(float (&logs)[8], const Gates& gates, const Stage<Config>& stage,
                                     int quarter) {
    const float4 bias = reinterpret_cast<const float4*>(stage.factors.decays)[quarter];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      float4 raw;
      if (gates.gate.dtype == Real::fp32) {
        raw = stage.template at<float4>(quarter % 2 ? stage.kP : stage.kUpdatingK, stage.row(half),
                                        quarter / 2);
      } else {
        const uint2 pairs = four_at(stage, stage.kUpdatingK, half, quarter);
        raw = unpack(kDtype == Dtype::fp16 ? Real::fp16 : Real::bf16, pairs.x, pairs.y);
      }
      float* const own = logs + 4 * half;
      own[0] = raw.x + bias.x, own[1] = raw.y + bias.y, own[2] = raw.z + bias.z, own[3] = raw.w + bias.w;
    }
    to_log_decays(logs, gates, stage.factors.rate);
    UNROLL
    for (int i = 0; i < 8; ++i) logs[i] = stage.row(i / 4) < stage.factors.span.count ? logs[i] : 0;
  }

  // Gives the band's own blocks of P and L.
  template <class Products>
  DEVICE static void decay_within_band(const Gates& gates, const Stage<Config>& stage, Block& p, Block& l) {
    Products products(stage.lane());
    NO_UNROLL
    for (int index = 0; index < kSlices; ++index) {
      const int quarter = quarter_of(stage, index);
      float logs[8];
      find_log_decays(logs, gates, stage, quarter);
      BandSlice slice;
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint2 q = four_at(stage, stage.kQ, half, quarter), k = four_at(stage, stage.kK, half, quarter);
        slice.q[half][0] = q.x, slice.q[half][1] = q.y, slice.k[half][0] = k.x, slice.k[half][1] = k.y;
      }
      products.add(slice, logs, [&](float total) {
        stage.factors.band_decays[stage.band()][4 * quarter + stage.lane() / 8] = decay_of(total);
      });
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto store = [&](int tile, const Four& x) {
          four_at(stage, tile, half, quarter) = {x[0], x[1]};
        };
        store(stage.kQ, slice.q[half]), store(stage.kK, slice.k[half]);
        store(stage.kUpdatingK, slice.updating_k[half]);
      }
    }
    __syncwarp();
    products.gather(p, l);
  }

  // With the band's own blocks of P and L.
  DEVICE static void join_bands(const Stage<Config>& stage, Block& p, Block& l) {
    store_products(stage, stage.band(), p, l);
    invert_own_block(stage, stage.kT, l);
    stage.sync();
    meet_earlier_bands(stage);
    stage.sync();

    decay_to_the_end(stage);
    finish_inverse(stage, stage.kT);
  }

  // Gives a block of each its factors, and stores P's.
  DEVICE static void store_products(const Stage<Config>& stage, int column_block, Block& p, Block& l) {
    const Factors& factors = stage.factors;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const int row = stage.row(i / 2 % 2);
      const float2 of_columns = stage.pair_of(factors.of_key, 2 * column_block + i / 4);
      const float of_column = i % 2 ? of_columns.y : of_columns.x;
      p[i] *= factors.of_query[row] * of_column, l[i] *= factors.beta[row] * factors.of_key[row] * of_column;
    }
    store_block<kDtype>(stage, stage.kP, column_block, p);
  }

  // The decays of the channels that a lane has of a slice, as an operand of a product.
  struct SliceDecays {
    float2 pairs[2] = {{1, 1}, {1, 1}};

    DEVICE void pass(const Stage<Config>& stage, int band, int slice) {
      UNROLL
      for (int i = 0; i < 2; ++i) {
        const float2 more = stage.pair_of(stage.factors.band_decays[band], 2 * slice + i);
        pairs[i] = {pairs[i].x * more.x, pairs[i].y * more.y};
      }
    }
    DEVICE void apply(PackedBlock& decayed, const PackedBlock& rows) const {
      UNROLL
      for (int i = 0; i < 4; ++i)
        decayed[i] = ptx::multiply_pairs<kDtype>(rows[i], ptx::pack<kDtype>(pairs[i / 2].x, pairs[i / 2].y));
    }
  };

  DEVICE static void load_slice(PackedBlock& rows, const Stage<Config>& stage, int tile, int slice) {
    const int lane = stage.lane();
    ptx::load_matrices(rows, stage.address(tile) +
                                 Panel::offset(stage.band() * kBandRows + lane % 16, 2 * slice + lane / 16));
  }

  // The band's other blocks of P and L. Its rows take the decay of each band that they pass, and so end with
  // those from the chunk's start.
  DEVICE static void meet_earlier_bands(const Stage<Config>& stage) {
    const int band = stage.band(), lane = stage.lane();
    Block p[kBands - 1] = {}, l[kBands - 1] = {};  // the nearest first
    NO_UNROLL
    for (int slice = 0; slice < kSlices && band > 0; ++slice) {
      PackedBlock own_q, own_k, q, k, keys;
      load_slice(own_q, stage, stage.kQ, slice), load_slice(own_k, stage, stage.kK, slice);
      const uint32_t own_keys =
          stage.address(stage.kUpdatingK) +
          Panel::offset(band * kBandRows + lane / 16 * 8 + lane % 8, 2 * slice + lane / 8 % 2);
      SliceDecays passed;
      UNROLL
      for (int i = 0; i < kBands - 1; ++i) {
        if (i >= band) continue;
        ptx::load_matrices(keys, own_keys - (i + 1) * kBandRows * kSlabRowBytes);
        warp::mma_16x16<kDtype>(p[i], i ? q : own_q, keys);
        warp::mma_16x16<kDtype>(l[i], i ? k : own_k, keys);
        passed.pass(stage, band - 1 - i, slice);
        passed.apply(q, own_q), passed.apply(k, own_k);
      }
      store_packed(stage, stage.kQ, slice, q), store_packed(stage, stage.kK, slice, k);
    }
    UNROLL
    for (int i = 0; i < kBands - 1; ++i) {
      const int column_block = (band + kBands - 1 - i) % kBands;
      if (i < band) {
        store_products(stage, column_block, p[i], l[i]);
        store_block<Dtype::fp16>(stage, stage.kT, column_block, l[i]);
      } else {
        store_packed(stage, stage.kP, column_block, {});
      }
    }
  }

  DEVICE static void decay_to_the_end(const Stage<Config>& stage) {
    const auto& band_decays = stage.factors.band_decays;
    const int channel = stage.thread;
    stage.factors.decays[channel] =
        band_decays[0][channel] * band_decays[1][channel] * band_decays[2][channel] * band_decays[3][channel];
#pragma unroll 2
    for (int slice = 0; slice < kSlices && stage.band() < kBands - 1; ++slice) {
      PackedBlock keys;
      load_slice(keys, stage, stage.kUpdatingK, slice);
      SliceDecays later;
      UNROLL
      for (int other = kBands - 1; other > 0; --other) {
        if (other > stage.band()) later.pass(stage, other, slice);
      }
      later.apply(keys, keys);
      store_packed(stage, stage.kUpdatingK, slice, keys);
    }
  }
};

}  // namespace attngen::linear::chunks
