// Products within a band of 16 tokens whose channels each have their own decay.
//
// Tensor cores need exp(G_i - G_j) as a factor of i times one of j, and an unbounded gate overflows unless
// both are at most 1. So the band is halved again and again. Where a cut parts j from i, j takes the decays
// from it up to the cut, and i those from the cut on. Each level is one product, of which only those pairs
// are kept.
#pragma once

#include "linear/chunks/stage.cuh"
#include "linear/lane_sums.cuh"

namespace attngen::linear::chunks {

// Four channels of a lane's row. A quad's make a slice, in an order that all operands share.
using Four = uint32_t[2];

// Of the lane's two rows. Q and K take the decays from the band's start, and the updating K those to its end.
struct BandSlice {
  Four q[2], k[2], updating_k[2];
};

template <Dtype kDtype>
class BandProducts {
 public:
  DEVICE explicit BandProducts(int lane) : lane_(lane) {}

  // One slice, with four log decays for each of the lane's rows. `note_total` gets their sum over the band,
  // for the channel `lane / 8` of the four.
  template <class Note>
  DEVICE void add(BandSlice& slice, const float (&logs)[8], Note note_total) {
    float sums[4] = {logs[0] + logs[4], logs[1] + logs[5], logs[2] + logs[6], logs[3] + logs[7]};
    const float sum = scattered_sum(sums);
    note_total(sum + __shfl_xor_sync(ptx::kAllLanes, sum, 4));
    Decays decays[2][4];
    UNROLL
    for (int i = 0; i < 8; ++i) decays[i / 4][i % 4] = {ptx::exp2(logs[i]), 1};
    add_levels(slice.q, slice.k, decays);
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, pair = i % 2;
      const Decays &low = decays[half][2 * pair], &high = decays[half][2 * pair + 1];
      slice.updating_k[half][pair] = scaled_pair<kDtype>(slice.k[half][pair], low.after, high.after);
      slice.q[half][pair] = scaled_pair<kDtype>(slice.q[half][pair], low.through, high.through);
      slice.k[half][pair] = scaled_pair<kDtype>(slice.k[half][pair], low.through, high.through);
    }
  }

  // <q, k> up to the diagonal, and <k, k> below it. The rest are zeros.
  DEVICE void gather(Block& of_queries, Block& of_keys) const {
    UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const int row = fragment::row(lane_, 0), column = fragment::column(lane_, slot);
      const auto fill = [&](Block& block, int element) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
          float value = column == row && element >= 2 ? diagonal_[2 * half + slot] : 0;
          UNROLL
          for (int level = 0; level < kLevels; ++level) {
            if (column < row && (row ^ column) >= 1 << level) value = within_[level][half][element];
          }
          block[6 * half + slot] = value;
        }
        block[2 + slot] = across_[element], block[4 + slot] = 0;
      };
      fill(of_keys, slot);
      fill(of_queries, 2 + slot);
    }
  }

 private:
  static constexpr int kLevels = 3;  // within eight tokens: parts of 1, 2 and 4

  // The products of decays around a token, within the part of the band that the levels have joined so far.
  struct Decays {
    float through, after;  // from the part's start through the token, and from there to its end
  };

  // `decays` start as each token's own and 1, and end as over the band.
  DEVICE void add_levels(const Four (&q)[2], const Four (&k)[2], Decays (&decays)[2][4]) {
    float totals[2][4];
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Four none = {};
      multiply(diagonal_, half ? q[1] : none, half ? none : q[0], k[half]);
      UNROLL
      for (int i = 0; i < 4; ++i) totals[half][i] = decays[half][i].through;
      UNROLL
      for (int level = 0; level < kLevels; ++level) {
        const int lanes_apart = 4 << level;
        const bool is_later = lane_ & lanes_apart;
        Four own_q, own_k;
        scale(own_q, q[half], decays[half], is_later);
        scale(own_k, k[half], decays[half], is_later);
        multiply(within_[level][half], own_q, own_k, own_k);
        UNROLL
        for (int i = 0; i < 4; ++i) {
          const float others = __shfl_xor_sync(ptx::kAllLanes, totals[half][i], lanes_apart);
          if (is_later) decays[half][i].through *= others;
          if (!is_later) decays[half][i].after *= others;
          totals[half][i] *= others;
        }
      }
    }
    Four later_q, later_k, earlier_k;
    scale(later_q, q[1], decays[1], true);
    scale(later_k, k[1], decays[1], true);
    scale(earlier_k, k[0], decays[0], false);
    multiply(across_, later_q, later_k, earlier_k);
    UNROLL
    for (int i = 0; i < 4; ++i) decays[1][i].through *= totals[0][i], decays[0][i].after *= totals[1][i];
  }

  DEVICE static void scale(Four& scaled, const Four& x, const Decays (&decays)[4], bool is_later) {
    UNROLL
    for (int i = 0; i < 2; ++i) {
      const Decays &low = decays[2 * i], &high = decays[2 * i + 1];
      const uint32_t factors =
          ptx::pack<kDtype>(is_later ? low.through : low.after, is_later ? high.through : high.after);
      scaled[i] = ptx::multiply_pairs<kDtype>(x[i], factors);
    }
  }

  // Eight keys and eight queries share one instruction's rows.
  DEVICE static void multiply(float (&sums)[4], const Four& q, const Four& k, const Four& columns) {
    const uint32_t rows[4] = {k[0], q[0], k[1], q[1]};
    ptx::mma<kDtype>(sums, rows, columns[0], columns[1]);
  }

  int lane_;
  float diagonal_[4] = {};  // of the queries alone
  float within_[kLevels][2][4] = {}, across_[4] = {};
};

}  // namespace attngen::linear::chunks
