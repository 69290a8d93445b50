// Brings rows from anywhere in memory into a swizzled tile, as 16-bit channels.
#pragma once

#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"
#include "device/swizzled_tile.h"
#include "device/widen.cuh"
#include "mla/problem.h"

namespace attngen::mla {

// The scales of the two halves of a pair. Each is the sum of two bf16 numbers, as one would put the same
// error on a whole group of channels.
template <bool kIsPowerOfTwo>
struct PairScale {
  uint32_t high, low;

  DEVICE static PairScale of(float first, float second) {
    const uint32_t high = ptx::pack<Dtype::bf16>(first, second);
    const float2 rounded = ptx::unpack<Dtype::bf16>(high);
    return {high, ptx::pack<Dtype::bf16>(first - rounded.x, second - rounded.y)};
  }
  DEVICE uint32_t times(uint32_t pair) const {
    if constexpr (kIsPowerOfTwo) return ptx::multiply_pairs<Dtype::bf16>(pair, high);
    return ptx::fma_pairs<Dtype::bf16>(pair, high, ptx::multiply_pairs<Dtype::bf16>(pair, low));
  }
  DEVICE uint4 times(uint4 pairs) const {
    return {times(pairs.x), times(pairs.y), times(pairs.z), times(pairs.w)};
  }
};

// One warp's work on kRows rows. Eight lanes share a row, and each lane finds the address of one part of one
// row for the others.
//
// Each 128 quantised bytes land in the first of the slabs that they will fill, and the lanes that copied them
// widen them there. So they need neither a buffer nor a barrier of their own.
template <class Config, class Tile, int kRows>
class Gather {
 public:
  DEVICE Gather(uint32_t warp, uint32_t lane) : first_row_(warp * kRows), lane_(lane), chunk_(lane % 8) {}

  // What this lane finds the address of.
  DEVICE int row() const { return first_row_ + lane_ % kRows; }
  DEVICE int part() const { return lane_ / 16; }

  // A bit for each of the warp's rows that has an address.
  DEVICE static uint32_t present(const char* address) {
    return __ballot_sync(ptx::kAllLanes, address != nullptr) & ((1 << kRows) - 1);
  }

  // The addresses of this lane's own rows. A shuffle would wait for the copies before it, so all come first.
  struct Sources {
    const char* parts[kRows / 4][2];
  };
  DEVICE Sources sources(const char* address) const {
    Sources sources;
    UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      UNROLL
      for (int part = 0; part < (Config::kRopeDim || Config::kHasV4Rows ? 2 : 1); ++part) {
        sources.parts[pass][part] = ptx::pointer_of_lane(address, 16 * part + 4 * pass + lane_ / 8);
      }
    }
    return sources;
  }

  // A row without an address becomes zeros. Only packed_v41 heeds `is_fp4`.
  template <KvDtype kFormat>
  DEVICE void start(Tile& tile, const Sources& sources, bool is_fp4) const {
    is_fp4 &= kFormat == KvDtype::packed_v41;
    UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const auto& parts = sources.parts[pass];
      const auto copy = [&](int slab, const char* line) {
        ptx::copy_async(address_in(tile, pass, chunk_) + slab * Tile::kSlabBytes, line + 16 * chunk_,
                        parts[kLatent] != nullptr);
      };
      UNROLL
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        if (kFormat == KvDtype::same) {
          copy(slab, parts[kLatent] + slab * kSlabRowBytes);
        } else if (slab == kFp8Slabs) {
          copy(slab, parts[kLatent] + V4Rows::kMixedFp8Channels);
        } else if (slab % 2 == 0 && has_fp8_chunk(slab) && !(is_fp4 && slab % kFp4LineSlabs)) {
          copy(slab, parts[kLatent] + (slab * kSlabChannels >> is_fp4));
        }
      }
      if constexpr (kFormat == KvDtype::packed_v4) {
        const uint32_t exponents = address_in(tile, pass, 0) + kScalesSlab * Tile::kSlabBytes;
        if (chunk_ < 2)
          ptx::copy_word_async(exponents + 4 * chunk_, parts[kScales] + 4 * chunk_, parts[kLatent] ? 4 : 0);
      } else if constexpr (kFormat == KvDtype::packed_v41) {
        if (chunk_ <= is_fp4) copy(kScalesSlab, parts[kScales]);
      } else if (kFormat == KvDtype::packed && chunk_ == 0) {
        copy(kScalesSlab, parts[kLatent] + kPackedLatent);
      }
      if constexpr (Config::kRopeDim > 0) {
        if (kFormat != KvDtype::fp8 || has_fp8_chunk(kLatentSlabs)) copy(kLatentSlabs, parts[kRope]);
      }
    }
  }

  // The whole warp calls this, once its copies have landed.
  DEVICE void widen(Tile& tile, bool is_fp4) const {
    if constexpr (Config::kKvDtype == KvDtype::packed_v41) {
      if (is_fp4) return widen_fp4(tile);
    }
    // A line is 128 bytes of a stored row, and becomes two slabs.
    constexpr int kLines =
        ceil_div(kLatentSlabs, 2) + (Config::kKvDtype == KvDtype::fp8 && Config::kRopeDim > 0);
    const auto slab_of = [](int line) { return lesser(2 * line, kLatentSlabs); };
    __syncwarp();
    NO_UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const auto read = [&](int slab, uint32_t chunk) {
        return ptx::load_shared(address_in(tile, pass, chunk) + slab * Tile::kSlabBytes);
      };
      const uint4 scale_bits = kHasScales ? read(kScalesSlab, 0) : uint4{};
      uint4 next = read(0, chunk_);
      UNROLL
      for (int line = 0; line < kLines; ++line) {
        const uint4 bytes = next;
        if (line + 1 < kLines) next = read(slab_of(line + 1), chunk_);
        __syncwarp();  // the other lanes have read what this one overwrites
        if (has_fp8_chunk(slab_of(line)))
          store_widened(tile, pass, slab_of(line), bytes, scale_of(scale_bits, line));
      }
    }
  }

 private:
  static constexpr int kLatentSlabs = Config::kLatentDim / kSlabChannels, kScalesSlab = 1;
  static constexpr bool kHasScales = Config::kKvDtype == KvDtype::packed || Config::kHasV4Rows;
  static constexpr int kFp8Slabs = kLatentSlabs - (Config::kKvDtype == KvDtype::packed_v4);
  static constexpr int kFp4LineSlabs = 4;

  // A lane widens the same chunk of each slab. The first line comes last, as it overwrites the scales.
  DEVICE void widen_fp4(Tile& tile) const {
    __syncwarp();
    NO_UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      UNROLL
      for (int line = 1; line >= 0; --line) {
        const auto in_slab = [&](int slab, uint32_t chunk) {
          return address_in(tile, pass, chunk) + slab * Tile::kSlabBytes;
        };
        const uint4 scale_bits = ptx::load_shared(in_slab(kScalesSlab, line));
        const uint32_t scales[] = {scale_bits.x, scale_bits.y, scale_bits.z, scale_bits.w};
        uint32_t codes[kFp4LineSlabs];
        UNROLL
        for (int i = 0; i < kFp4LineSlabs; ++i)
          codes[i] =
              ptx::load_shared_word(in_slab(line * kFp4LineSlabs, 2 * i + chunk_ / 4) + chunk_ % 4 * 4);
        __syncwarp();  // the other lanes have read what this one overwrites
        UNROLL
        for (int i = 0; i < kFp4LineSlabs; ++i) {
          ptx::store_shared(in_slab(line * kFp4LineSlabs + i, chunk_),
                            Widen<Config::kDtype>::nibbles(codes[i], scales[i] >> chunk_ / 2 * 8));
        }
      }
    }
  }

  // Eight lanes have 16 FP8 channels each, but only four where those from `slab` on fill a single slab.
  DEVICE bool has_fp8_chunk(int slab) const { return slab + 1 < kFp8Slabs || chunk_ < 4; }

  // Of this lane's channels in a line. In V4 each half of a line has its own exponent, and in V4.1 each
  // quarter.
  DEVICE float scale_of(uint4 bits, int line) const {
    const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
    if constexpr (!Config::kHasV4Rows) return __uint_as_float(words[line % 4]);
    if constexpr (Config::kKvDtype == KvDtype::packed_v41)
      return __uint_as_float((words[line] >> chunk_ / 2 * 8 & 0xff) << 23);
    return __uint_as_float((words[line / 2] >> (line % 2 * 16 + chunk_ / 4 * 8) & 0xff) << 23);
  }

  DEVICE uint32_t address_in(Tile& tile, int pass, uint32_t chunk) const {
    return ptx::shared_address(&tile) + Tile::offset(first_row_ + 4 * pass + lane_ / 8, chunk);
  }

  // Four lanes write the first of their two chunks first and four the second, which avoids bank conflicts.
  DEVICE void store_widened(Tile& tile, int pass, int slab, uint4 bytes, float scale) const {
    const bool swaps = chunk_ >= 4;
    const auto store = [&](uint32_t chunk, uint32_t first, uint32_t second) {
      ptx::store_shared(address_in(tile, pass, 2 * chunk_ + chunk) + slab * Tile::kSlabBytes,
                        widened(first, second, scale));
    };
    store(swaps, swaps ? bytes.z : bytes.x, swaps ? bytes.w : bytes.y);
    store(!swaps, swaps ? bytes.x : bytes.z, swaps ? bytes.y : bytes.w);
  }

  DEVICE static uint4 widened(uint32_t first, uint32_t second, float scale) {
    const uint4 pairs = Widen<Config::kDtype>::template bytes<KvDtype::fp8>(first, second);
    return kHasScales ? PairScale<Config::kHasV4Rows>::of(scale, scale).times(pairs) : pairs;
  }

  uint32_t first_row_, lane_, chunk_;
};

}  // namespace attngen::mla
