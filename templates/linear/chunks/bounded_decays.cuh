// Products within a band of 16 tokens whose gates are bounded, in bf16.
//
// Eight tokens then decay by no more than 2^-64, whose reciprocal bf16 holds with room to spare. So all pairs
// can share one cut, in the band's middle, and a product that would overflow lies above the diagonal.
#pragma once

#include "linear/chunks/band_decays.cuh"

namespace attngen::linear::chunks {

class BoundedBandProducts {
 public:
  DEVICE explicit BoundedBandProducts(int lane) : lane_(lane) {}

  DEVICE static bool serves(const Gates& gates) {
    return gates.form == GateForm::bounded && gates.lower_bound >= -64 / (kHalf * kLog2E);
  }

  // One slice, as in BandProducts.
  template <class Note>
  DEVICE void add(BandSlice& slice, const float (&logs)[8], Note note_total) {
    float total = 0;
    multiply(undecayed_, slice.q, slice.k);
    Four q[2], k[2], columns[2];
    UNROLL
    for (int pair = 0; pair < 2; ++pair) {
      float2 to_token[2], to_middle[2], before, after;  // from the middle, from the token; of the two halves
      const auto find_factors = [&](int i, float float2::* channel) {
        const float first = running_sum(logs[i]), second = running_sum(logs[4 + i]);
        const float of_first = last_of(first), of_second = last_of(second);
        to_token[0].*channel = ptx::exp2(first - of_first),
        to_middle[0].*channel = ptx::exp2(of_first - first);
        to_token[1].*channel = ptx::exp2(second), to_middle[1].*channel = ptx::exp2(-second);
        before.*channel = ptx::exp2(of_first), after.*channel = ptx::exp2(of_second);
        if (lane_ / 8 == i) total = of_first + of_second;
      };
      find_factors(2 * pair, &float2::x), find_factors(2 * pair + 1, &float2::y);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        // Gives x with `first`, and leaves it with both.
        const auto scale = [](uint32_t& x, float2 first, float2 second) {
          const float2 wide = ptx::unpack<kDtype>(x), once = {wide.x * first.x, wide.y * first.y};
          x = ptx::pack<kDtype>(once.x * second.x, once.y * second.y);
          return ptx::pack<kDtype>(once.x, once.y);
        };
        slice.updating_k[half][pair] = slice.k[half][pair];
        columns[half][pair] = scale(slice.updating_k[half][pair], to_middle[half], after);
        q[half][pair] = scale(slice.q[half][pair], to_token[half], before);
        k[half][pair] = scale(slice.k[half][pair], to_token[half], before);
      }
    }
    multiply(of_queries_, q, columns);
    multiply(of_keys_, k, columns);
    note_total(total);
  }

  // <q, k> up to the diagonal, and <k, k> below it. The rest are zeros.
  DEVICE void gather(Block& of_queries, Block& of_keys) const {
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const int row = fragment::row(lane_, i / 2 % 2), column = fragment::column(lane_, i / 4 * 2 + i % 2);
      of_queries[i] = column < row ? of_queries_[i] : column == row ? undecayed_[i] : 0;
      of_keys[i] = column < row ? of_keys_[i] : 0;
    }
  }

 private:
  static constexpr Dtype kDtype = Dtype::bf16;
  static constexpr int kHalf = kBandRows / 2;

  // Over the rows of a half, which lie four lanes apart.
  DEVICE float running_sum(float x) const {
    UNROLL
    for (int distance = 4; distance < kWarpLanes; distance *= 2) {
      const float earlier = __shfl_up_sync(ptx::kAllLanes, x, distance);
      if (lane_ >= distance) x += earlier;
    }
    return x;
  }
  DEVICE float last_of(float x) const { return __shfl_sync(ptx::kAllLanes, x, lane_ | (kWarpLanes - 4)); }

  DEVICE static void multiply(Block& sums, const Four (&rows)[2], const Four (&columns)[2]) {
    warp::mma_16x16<kDtype>(sums, {rows[0][0], rows[1][0], rows[0][1], rows[1][1]},
                            {columns[0][0], columns[0][1], columns[1][0], columns[1][1]});
  }

  int lane_;
  Block of_queries_ = {}, of_keys_ = {};
  Block undecayed_ = {};  // its diagonal is P's, which then has no rounded factors
};

}  // namespace attngen::linear::chunks
