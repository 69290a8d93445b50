// Prepares a chunk of Kimi Delta Attention. Each channel has its own decay, so the tiles take the decays:
// first those within a band, and then those of the bands between. No factor is above 1.
#pragma once

#include "linear/chunks/band_decays.cuh"
#include "linear/chunks/inverse.cuh"
#include "linear/chunks/norms.cuh"
#include "linear/lane_sums.cuh"

namespace attngen::linear::chunks {

template <class Config>
class ChannelGatePreparer {
 public:
  DEVICE static void prepare(const Problem& problem, const Stage<Config>& stage) {
    find_norms(problem, stage);
    __syncwarp();
    BandProducts<kDtype> products;
    NO_UNROLL
    for (int round = 0; round < kRounds; ++round)
      decay_within_band(problem.gates, stage, chunk_of(stage, round), products);
    Block p, l;
    products.gather(p, l);
    __syncwarp();
    join_bands(stage.unhoisted(stage.factors.span.count), p, l);
  }

 private:
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kRounds = 4;  // in each, a lane has eight channels of its two rows

  // Two neighbouring rows then use different banks.
  DEVICE static int chunk_of(Seat seat, int round) { return round / 2 * 8 + seat.lane() % 4 * 2 + round % 2; }

  DEVICE static Channels eight_of(const float* vector, int chunk) {
    return reinterpret_cast<const Channels*>(vector)[chunk];
  }
  DEVICE static Chunk scaled(const Chunk& x, const Channels& by) {
    Chunk product = by.to_chunk<kDtype>();
    UNROLL
    for (int i = 0; i < Chunk::kWords; ++i)
      product.words[i] = ptx::multiply_pairs<kDtype>(x.words[i], product.words[i]);
    return product;
  }
  DEVICE static void multiply(Channels& x, const Channels& by) {
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) x.values[i] *= by.values[i];
  }

  DEVICE static Channels log_decays(const Gates& raw, const Stage<Config>& stage, int row, int chunk) {
    Channels gates;
    if (raw.gate.dtype == Real::fp32) {
      const float4 low = stage.template at<float4>(stage.kUpdatingK, row, chunk);
      const float4 high = stage.template at<float4>(stage.kP, row, chunk);
      gates = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
      gates = Channels::from<kDtype>(Chunk(stage.at(stage.kUpdatingK, row, chunk)));
    }
    const Channels biases = eight_of(stage.factors.decays, chunk);
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) gates.values[i] += biases.values[i];
    to_log_decays(gates.values, raw, stage.factors.rate);
    return row < stage.factors.span.count ? gates : Channels{};
  }

  // Sums each of eight channels over the band's rows. The lanes of row i get channel i.
  DEVICE static float band_sum(const Channels (&rows)[2]) {
    float sums[Channels::kCount];
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) sums[i] = rows[0].values[i] + rows[1].values[i];
    return scattered_sum(sums);
  }

  // Q and K take the decays from the band's start, and the updating K those to its end.
  DEVICE static void decay_within_band(const Gates& gates, const Stage<Config>& stage, int chunk,
                                       BandProducts<kDtype>& products) {
    const Channels logs[2] = {log_decays(gates, stage, stage.row(0), chunk),
                              log_decays(gates, stage, stage.row(1), chunk)};
    stage.factors.band_decays[stage.band()][chunk * kChunkChannels + stage.lane() / 4] =
        decay_of(band_sum(logs));
    UNROLL
    for (int slice = 0; slice < 2; ++slice) {
      const auto four_at = [&](int tile, int half) -> uint2& {
        return (&stage.template at<uint2>(tile, stage.row(half), chunk))[slice];
      };
      Four q[2], k[2];
      typename BandProducts<kDtype>::Decays decays[2][4];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint2 queries = four_at(stage.kQ, half), keys = four_at(stage.kK, half);
        q[half][0] = queries.x, q[half][1] = queries.y, k[half][0] = keys.x, k[half][1] = keys.y;
        UNROLL
        for (int i = 0; i < 4; ++i) decays[half][i] = {ptx::exp2(logs[half].values[4 * slice + i]), 1};
      }
      products.add(q, k, decays);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto& by = decays[half];
        const auto from_the_start = [&](const Four& x) {
          return uint2{scaled_pair<kDtype>(x[0], by[0].through, by[1].through),
                       scaled_pair<kDtype>(x[1], by[2].through, by[3].through)};
        };
        four_at(stage.kQ, half) = from_the_start(q[half]);
        four_at(stage.kK, half) = from_the_start(k[half]);
        four_at(stage.kUpdatingK, half) = {scaled_pair<kDtype>(k[half][0], by[0].after, by[1].after),
                                           scaled_pair<kDtype>(k[half][1], by[2].after, by[3].after)};
      }
    }
  }

  // With the band's own blocks of P and L.
  DEVICE static void join_bands(const Stage<Config>& stage, Block& p, Block& l) {
    apply_factors(stage, p, stage.band(), false);
    store_block<kDtype>(stage, stage.kP, stage.band(), p);
    apply_factors(stage, l, stage.band(), true);
    invert_own_block(stage, l);
    stage.sync();
    NO_UNROLL
    for (int has_keys = 0; has_keys < 2; ++has_keys) meet_earlier_bands(stage, has_keys);
    stage.sync();

    decay_to_the_end(stage);
    finish_inverse(stage);
  }

  DEVICE static void apply_factors(const Stage<Config>& stage, Block& block, int column_block,
                                   bool has_keys) {
    const Factors& factors = stage.factors;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = stage.row(i % 2);
      const float of_row = has_keys ? factors.beta[row] * factors.of_key[row] : factors.of_query[row];
      const float2 of_columns = stage.pair_of(factors.of_key, 2 * column_block + i / 2);
      block[2 * i] *= of_row * of_columns.x, block[2 * i + 1] *= of_row * of_columns.y;
    }
  }

  // The band's other blocks of P, or of L. Its rows take the decay of each band that they pass, and so end
  // with those from the chunk's start.
  DEVICE static void meet_earlier_bands(const Stage<Config>& stage, bool has_keys) {
    const int tile = has_keys ? stage.kK : stage.kQ;
    Block blocks[kBands - 1] = {};  // the nearest first
    NO_UNROLL
    for (int round = 0; round < kRounds && stage.band() > 0; ++round) {
      const int chunk = chunk_of(stage, round);
      const Chunk own[2] = {stage.at(tile, stage.row(0), chunk), stage.at(tile, stage.row(1), chunk)};
      Chunk rows[2] = {own[0], own[1]};
      Channels passed{{1, 1, 1, 1, 1, 1, 1, 1}};
      UNROLL
      for (int i = 0; i < kBands - 1; ++i) {
        if (i >= stage.band()) continue;
        UNROLL
        for (int half = 0; half < 2; ++half) {
          const Chunk keys = stage.at(stage.kUpdatingK, stage.row(half) - (i + 1) * kBandRows, chunk);
          UNROLL
          for (int word = 0; word < Chunk::kWords; word += 2) {
            const uint32_t a[4] = {rows[0].words[word], rows[1].words[word], rows[0].words[word + 1],
                                   rows[1].words[word + 1]};
            ptx::mma<kDtype>(blocks[i] + 4 * half, a, keys.words[word], keys.words[word + 1]);
          }
        }
        multiply(passed, eight_of(stage.factors.band_decays[stage.band() - 1 - i], chunk));
        rows[0] = scaled(own[0], passed), rows[1] = scaled(own[1], passed);
      }
      stage.at(tile, stage.row(0), chunk) = rows[0], stage.at(tile, stage.row(1), chunk) = rows[1];
    }
    UNROLL
    for (int i = 0; i < kBands - 1; ++i) {  // those that wrap around are P's zeros
      const int column_block = (stage.band() + kBands - 1 - i) % kBands;
      if (i < stage.band()) apply_factors(stage, blocks[i], column_block, has_keys);
      if (!has_keys) store_block<kDtype>(stage, stage.kP, column_block, blocks[i]);
      if (has_keys && i < stage.band()) store_block<Dtype::fp16>(stage, stage.kT, column_block, blocks[i]);
    }
  }

  DEVICE static void decay_to_the_end(const Stage<Config>& stage) {
    const auto& band_decays = stage.factors.band_decays;
    const int channel = stage.thread;
    stage.factors.decays[channel] =
        band_decays[0][channel] * band_decays[1][channel] * band_decays[2][channel] * band_decays[3][channel];
    NO_UNROLL
    for (int round = 0; round < kRounds && stage.band() < kBands - 1; ++round) {
      const int chunk = chunk_of(stage, round);
      Channels later = eight_of(band_decays[kBands - 1], chunk);
      UNROLL
      for (int other = 1; other < kBands - 1; ++other) {
        if (other > stage.band()) multiply(later, eight_of(band_decays[other], chunk));
      }
      UNROLL
      for (int half = 0; half < 2; ++half) {
        Chunk& keys = stage.at(stage.kUpdatingK, stage.row(half), chunk);
        keys = scaled(Chunk(keys), later);
      }
    }
  }
};

}  // namespace attngen::linear::chunks
