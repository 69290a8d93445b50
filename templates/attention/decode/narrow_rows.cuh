// Products with quantised keys and values, which are widened in registers, between ldmatrix and mma. That
// permutes their channels as ChannelOrder says: Q is permuted to match, and so are the columns of the output.
#pragma once

#include "attention/decode/narrow_tile.h"
#include "device/fragment.h"
#include "device/products.cuh"
#include "device/widen.cuh"

namespace attngen::decode {

// Sixteen rows of K or V in shared memory, as the cache stores them.
template <KvDtype kFormat, int kChannels>
struct NarrowRows {
  static constexpr int kRows = 16;
  static constexpr bool kHasScales = kFormat == KvDtype::nvfp4;
  using Codes = NarrowTile<kRows, greater(2 * kChannels / ChannelOrder<kFormat>::kPerUnit, 32)>;

  // Block scales follow the codes, as the words that hold them: a row's may begin two bytes into its first.
  static constexpr int kScaleWords = ceil_div(kChannels, 4 * kFp4BlockChannels) + 1;
  DEVICE static uint32_t scales_offset(int row) { return Codes::kBytes + 4 * kScaleWords * row; }

  alignas(128) unsigned char bytes[Codes::kBytes + (kHasScales ? 4 * kScaleWords * kRows : 0)];
};

template <Dtype kDtype, KvDtype kFormat, int kChannels>
class NarrowOperand {
 public:
  // What both products must still be multiplied by.
  static constexpr float kFactor = kFormat == KvDtype::nvfp4 ? Widen<kDtype>::kNibbleFactor : 1;

  // For NVFP4, lanes i and i + 16 pass the bytes that come before row i's first block scale.
  DEVICE NarrowOperand(uint32_t address, Fp8Widening fp8, int scale_lead)
      : start_(warp::Operand<typename Rows::Codes>{address}.down_first()), fp8_(fp8) {
    if constexpr (Rows::kHasScales) {
      const uint32_t row = address + Rows::scales_offset(ptx::lane() % 16);
      const uint32_t selector = 0xa280 + 0x1111 * (scale_lead + ptx::lane() / 16);
      uint32_t words[Rows::kScaleWords];
      UNROLL
      for (int i = 0; i < Rows::kScaleWords; ++i) words[i] = ptx::load_shared_word(row + 4 * i);
      UNROLL
      for (int i = 0; i < kLoads; ++i)
        scales_[i] = Widen<kDtype>::nibble_scales(ptx::permute_bytes(words[i], words[i + 1], selector));
    }
  }

  // D += A Bᵀ, where these rows are B, and A has been through `match_channel_order`
  template <int kBands, class ATile>
  DEVICE void mma_ABt(float (&d)[kBands][8], warp::Operand<ATile> a) const {
    const uint32_t a_start = a.down_first();
    UNROLL
    for (int load = 0; load < kLoads; ++load) {
      uint32_t words[4], scales[2];
      ptx::load_matrices(words, Rows::Codes::advance(start_, 0, 2 * load));
      UNROLL
      for (int half = 0; half < 2; ++half)
        scales[half] = scales_of(load, 8 * half + ptx::lane() / 4, ptx::lane() / 2 % 2);
      UNROLL
      for (int part = 0; part < chunks_of(load); ++part) {
        UNROLL
        for (int i = 0; i < kPerUnit; i += 2) {
          uint32_t a_slice[4], b_slice[4];
          UNROLL
          for (int half = 0; half < 2; ++half) {
            const uint32_t scale = halves(scales[half], scales[half], part);
            b_slice[2 * half] = widen(words[2 * part + half], i, scale);
            b_slice[2 * half + 1] = widen(words[2 * part + half], i + 1, scale);
          }
          UNROLL
          for (int band = 0; band < kBands; ++band) {
            ptx::load_matrices(a_slice, ATile::advance(a_start, 16 * band, (2 * load + part) * kPerUnit + i));
            warp::mma_16x16<kDtype>(d[band], a_slice, b_slice);
          }
        }
      }
    }
  }

  // D += A B, where these rows are B
  template <int kBands>
  DEVICE void mma_AB(float (&d)[kBands][kChannels / 2], const uint32_t (&a)[kBands][1][4]) const {
    UNROLL
    for (int load = 0; load < kLoads; ++load) {
      uint32_t words[4], scales[4];
      ptx::load_matrices_transposed(words, Rows::Codes::advance(start_, 0, 2 * load));
      UNROLL
      for (int slot = 0; slot < 4; ++slot)
        scales[slot] = scales_of(load, fragment::column(ptx::lane(), slot), ptx::lane() / 16);
      UNROLL
      for (int part = 0; part < chunks_of(load); ++part) {
        UNROLL
        for (int i = 0; i < kPerUnit; ++i) {
          const uint32_t upper = widen(words[2 * part], i, halves(scales[0], scales[1], part));
          const uint32_t lower = widen(words[2 * part + 1], i, halves(scales[2], scales[3], part));
          UNROLL
          for (int band = 0; band < kBands; ++band)
            ptx::mma<kDtype>(d[band] + 4 * ((2 * load + part) * kPerUnit + i), a[band][0], upper, lower);
        }
      }
    }
  }

 private:
  using Rows = NarrowRows<kFormat, kChannels>;
  static constexpr int kPerUnit = ChannelOrder<kFormat>::kPerUnit;
  static constexpr int kChunks = kChannels / ChannelOrder<kFormat>::kPerChunk;
  static constexpr int kLoads = ceil_div(kChunks, 2);  // ldmatrix takes two chunks of each row

  DEVICE static constexpr int chunks_of(int load) { return lesser(kChunks - 2 * load, 2); }

  // A chunk holds two blocks. These are the scales of the same one in both chunks of a load.
  DEVICE uint32_t scales_of(int load, int row, int block) const {
    return Rows::kHasScales ? ptx::broadcast(scales_[load], row + 16 * block) : 0;
  }
  DEVICE static uint32_t halves(uint32_t first, uint32_t second, int which) {
    return ptx::permute_bytes(first, second, which ? 0x7632 : 0x5410);
  }

  // That channel of both units of a word.
  DEVICE uint32_t widen(uint32_t word, int channel, uint32_t scales) const {
    if constexpr (Rows::kHasScales) {
      return Widen<kDtype>::nibble_of_halves(word, channel, scales);
    } else {
      return Widen<kDtype>::template byte_of_halves<kFormat>(word, channel, fp8_);
    }
  }

  uint32_t start_;
  Fp8Widening fp8_;
  uint32_t scales_[kLoads] = {};  // of row lane % 16 and block lane / 16
};

// Permutes the 16-bit channels of a warp's kWarpRows rows of a SwizzledTile, in place.
template <KvDtype kFormat, int kWarpRows, class Tile>
DEVICE void match_channel_order(Tile& tile, int first_row) {
  using Order = ChannelOrder<kFormat>;
  if constexpr (Order::kPerUnit > 1) {
    __syncwarp();
    NO_UNROLL
    for (int item = ptx::lane(); item < kWarpRows * Tile::kChannels / Order::kPerChunk; item += 32) {
      const auto place = [&](int chunk) {
        return ptx::shared_address(&tile) +
               Tile::offset(first_row + item % kWarpRows, item / kWarpRows * Order::kPerUnit + chunk);
      };
      uint32_t pairs[Order::kPerUnit][4];
      UNROLL
      for (int i = 0; i < Order::kPerUnit; ++i) {
        const uint4 chunk = ptx::load_shared(place(i));
        pairs[i][0] = chunk.x, pairs[i][1] = chunk.y, pairs[i][2] = chunk.z, pairs[i][3] = chunk.w;
      }
      const auto pair_at = [&](int column) {
        const int first = Order::channel(column), second = Order::channel(column + 1);
        return ptx::permute_bytes(pairs[first / 8][first % 8 / 2], pairs[second / 8][second % 8 / 2],
                                  first % 2 ? 0x7632 : 0x5410);
      };
      UNROLL
      for (int i = 0; i < Order::kPerUnit; ++i)
        ptx::store_shared(place(i),
                          {pair_at(8 * i), pair_at(8 * i + 2), pair_at(8 * i + 4), pair_at(8 * i + 6)});
    }
  }
}

}  // namespace attngen::decode
