// Brings rows from anywhere in memory into a swizzled tile, as 16-bit channels.
#pragma once

#include "attention/widen.cuh"
#include "common/swizzled_tile.h"
#include "mla/params.h"
#include "ptx/hinted_copy.cuh"
#include "ptx/warp.cuh"

namespace attngen::mla {

DEVICE ptx::Eviction eviction_of(Reuse reuse) {
  using ptx::Eviction;
  return reuse == Reuse::none ? Eviction::first : reuse == Reuse::by_all ? Eviction::last : Eviction::normal;
}

// One warp's work on kRows rows. Eight lanes share a row, and each lane finds the address of one part of one
// row for the others.
//
// FP8 bytes land in one of the two chunks that they will fill, and the lane that copied them widens them
// there. So they need neither a buffer nor a barrier of their own.
template <class Config, class Tile, int kRows>
class Gather {
 public:
  DEVICE Gather(uint32_t warp, uint32_t lane) : first_row_(warp * kRows), lane_(lane), column_(lane % 8) {}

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
      for (int part = 0; part < (Config::kRopeDim ? 2 : 1); ++part) {
        sources.parts[pass][part] = ptx::pointer_of_lane(address, 16 * part + 4 * pass + lane_ / 8);
      }
    }
    return sources;
  }

  // A row without an address becomes zeros.
  template <KvDtype kFormat>
  DEVICE void start(Tile& tile, const Sources& sources, ptx::Eviction eviction) const {
    UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const auto& parts = sources.parts[pass];
      const auto copy = [&](uint32_t to, int slab, const char* from) {
        ptx::copy_async(to + slab * Tile::kSlabBytes, from, parts[kLatent] != nullptr, eviction);
      };
      const uint32_t plain = place(tile, pass, column_), narrow = narrow_place(tile, pass);
      const char* latent = parts[kLatent] + 16 * column_;
      UNROLL
      for (int slab = 0; slab < kLatentSlabs; ++slab) {
        if (kFormat == KvDtype::same) copy(plain, slab, latent + slab * kSlabRowBytes);
        if (kFormat != KvDtype::same && has_narrow(slab, kLatentSlabs))
          copy(narrow, slab, latent + slab * kSlabChannels);
      }
      if (kFormat == KvDtype::packed) copy(narrow ^ 16, 0, parts[kLatent] + kPackedLatent);  // the scales
      if constexpr (Config::kRopeDim > 0) {
        const char* rope = parts[kRope] + 16 * column_;
        if (kFormat != KvDtype::fp8) copy(plain, kLatentSlabs, rope);
        if (kFormat == KvDtype::fp8 && has_narrow(0, 1)) copy(narrow, kLatentSlabs, rope);
      }
    }
  }

  // Once this lane's copies have landed.
  DEVICE void widen(Tile& tile) const {
    constexpr int kLatentPieces = ceil_div(kLatentSlabs, 2);
    constexpr int kPieces = kLatentPieces + (Config::kKvDtype == KvDtype::fp8 && Config::kRopeDim > 0);
    NO_UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const auto at = [&](int piece) {
        return narrow_place(tile, pass) + lesser(2 * piece, kLatentSlabs) * Tile::kSlabBytes;
      };
      const auto has = [&](int piece) {
        return piece < kLatentPieces ? has_narrow(2 * piece, kLatentSlabs) : has_narrow(0, 1);
      };
      const uint4 scale_bits = Config::kKvDtype == KvDtype::packed ? ptx::load_shared(at(0) ^ 16) : uint4{};
      const uint32_t scales[] = {scale_bits.x, scale_bits.y, scale_bits.z, scale_bits.w};
      uint4 next = ptx::load_shared(at(0));
      UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const uint4 bytes = next;
        if (piece + 1 < kPieces && has(piece + 1)) next = ptx::load_shared(at(piece + 1));
        if (has(piece)) widen_piece(at(piece), bytes, __uint_as_float(scales[piece % 4]));
      }
    }
  }

 private:
  static constexpr int kLatentSlabs = Config::kLatentDim / kSlabChannels;

  // Eight lanes' pieces of 16 FP8 channels fill two slabs. Whether this lane has one that starts at `slab`.
  DEVICE bool has_narrow(int slab, int slabs) const {
    return slab % 2 == 0 && (slab + 1 < slabs || column_ < 4);
  }

  // The swizzle comes last. Given a sum of a uniform and another address, ptxas 13.0 turns a copy with an
  // eviction hint into an illegal instruction.
  DEVICE uint32_t place(Tile& tile, int pass, uint32_t chunk) const {
    const uint32_t row = first_row_ + 4 * pass + lane_ / 8;
    const uint32_t start = ptx::shared_address(&tile) + chunk / 8 * Tile::kSlabBytes + row * kSlabRowBytes;
    return start ^ (chunk % 8 ^ row % 8) * 16;
  }
  // Four lanes use the first chunk of their two and four the second, which avoids bank conflicts.
  DEVICE uint32_t narrow_place(Tile& tile, int pass) const {
    return place(tile, pass, 2 * column_ + column_ / 4);
  }

  DEVICE void widen_piece(uint32_t place, uint4 bytes, float scale) const {
    const bool second = column_ >= 4;
    ptx::store_shared(place, widened(second ? bytes.z : bytes.x, second ? bytes.w : bytes.y, scale));
    ptx::store_shared(place ^ 16, widened(second ? bytes.x : bytes.z, second ? bytes.y : bytes.w, scale));
  }

  DEVICE static uint4 widened(uint32_t first, uint32_t second, float scale) {
    const uint4 pairs = attention::Widen<Config::kDtype>::template bytes<KvDtype::fp8>(first, second);
    if constexpr (Config::kKvDtype != KvDtype::packed) return pairs;
    // The scale as the sum of two bf16 numbers, as one would put the same error on 128 channels.
    const uint32_t high = ptx::pack<Dtype::bf16>(scale, scale);
    const float rest = scale - ptx::unpack<Dtype::bf16>(high).x;
    const uint32_t low = ptx::pack<Dtype::bf16>(rest, rest);
    const auto scaled = [&](uint32_t pair) {
      return ptx::fma_pairs<Dtype::bf16>(pair, high, ptx::multiply_pairs<Dtype::bf16>(pair, low));
    };
    return {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)};
  }

  uint32_t first_row_, lane_, column_;
};

}  // namespace attngen::mla
