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

// One warp's work on kRows rows: up to kSlabs slabs of latent channels, and perhaps the RoPE slab. Eight
// lanes share a row, and each lane finds the address of one part of one row for the others.
//
// FP8 bytes land in one of the two chunks that they will fill, and the lane that copied them widens them
// there. So they need neither a buffer nor a barrier of their own.
template <class Config, class Tile, int kRows, int kSlabs>
class Gather {
 public:
  DEVICE Gather(uint32_t lane, int first_row, int first_slab, bool with_rope)
      : lane_(lane),
        first_row_(first_row),
        first_slab_(first_slab),
        with_rope_(with_rope && Config::kRopeDim > 0) {}

  // What this lane finds the address of.
  DEVICE int row() const { return first_row_ + lane_ % kRows; }
  DEVICE int part() const { return lane_ / 16; }

  // A bit for each of the warp's rows that has an address.
  DEVICE static uint32_t present(const char* address) {
    return __ballot_sync(ptx::kAllLanes, address != nullptr) & ((1 << kRows) - 1);
  }

  // A row without an address becomes zeros.
  template <KvDtype kFormat>
  DEVICE void start(Tile& tile, const char* address, ptx::Eviction eviction) const {
    UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const int source = 4 * pass + lane_ / 8;
      const char* latent = ptx::pointer_of_lane(address, source);
      const bool wanted = latent != nullptr;
      const auto copy = [&](uint32_t to, const char* from) { ptx::copy_async(to, from, wanted, eviction); };
      if constexpr (kFormat == KvDtype::same) {
        latent += first_slab_ * kSlabRowBytes + 16 * column();
        const uint32_t to = plain_place(tile, pass, first_slab_);
        UNROLL
        for (int slab = 0; slab < kSlabs; ++slab) {
          if (has_slab(slab)) copy(to + slab * Tile::kSlabBytes, latent + slab * kSlabRowBytes);
        }
      } else {
        latent += first_slab_ * kSlabChannels + 16 * column();
        const uint32_t to = narrow_place(tile, pass, first_slab_);
        UNROLL
        for (int slab = 0; slab < kSlabs; slab += 2) {
          if (has_slab(slab + column() / 4))
            copy(to + slab * Tile::kSlabBytes, latent + slab * kSlabChannels);
        }
      }
      if (!with_rope_) continue;
      const char* rope = ptx::pointer_of_lane(address, 16 + source) + 16 * column();
      if constexpr (kFormat != KvDtype::fp8) {
        copy(plain_place(tile, pass, kLatentSlabs), rope);
      } else if (column() < 4) {
        copy(narrow_place(tile, pass, kLatentSlabs), rope);
      }
    }
  }

  // This lane's share of the rows' scales, for `widen`.
  DEVICE float read_scale(const char* address) const {
    if constexpr (Config::kKvDtype != KvDtype::packed) return 0;
    const char* latent = ptx::pointer_of_lane(address, lane_ % kRows);
    const int group = first_slab_ / 2 + lane_ / kRows % (kSlabs / 2);
    return latent ? __ldg(reinterpret_cast<const float*>(latent + kPackedLatent) + group) : 0.f;
  }

  // Once this lane's copies have landed.
  DEVICE void widen(Tile& tile, float scale) const {
    // A scale as the sum of two bf16 numbers, so that the product is rounded only once.
    const float high = ptx::unpack<Dtype::bf16>(ptx::pack<Dtype::bf16>(scale, 0)).x;
    const int halves = ptx::pack<Dtype::bf16>(high, scale - high);
    NO_UNROLL
    for (int pass = 0; pass < kRows / 4; ++pass) {
      const uint32_t place = narrow_place(tile, pass, first_slab_);
      UNROLL
      for (int slab = 0; slab < kSlabs; slab += 2) {
        const int source = slab / 2 * kRows + 4 * pass + lane_ / 8;
        const uint32_t its_scale = Config::kKvDtype == KvDtype::packed ? ptx::broadcast(halves, source) : 0;
        if (has_slab(slab + column() / 4)) widen_chunk(place + slab * Tile::kSlabBytes, its_scale);
      }
      if (Config::kKvDtype == KvDtype::fp8 && with_rope_ && column() < 4) {
        widen_chunk(narrow_place(tile, pass, kLatentSlabs), 0);
      }
    }
  }

 private:
  static constexpr int kLatentSlabs = Config::kLatentDim / kSlabChannels;

  DEVICE uint32_t column() const { return lane_ % 8; }
  DEVICE bool has_slab(int slab) const { return kLatentSlabs % 2 == 0 || first_slab_ + slab < kLatentSlabs; }

  // The swizzle comes last. Given a sum of a uniform and another address, ptxas 13.0 turns a copy with an
  // eviction hint into an illegal instruction.
  DEVICE uint32_t place(Tile& tile, int pass, int slab, uint32_t chunk) const {
    const uint32_t row = first_row_ + 4 * pass + lane_ / 8;
    const uint32_t start =
        ptx::shared_address(&tile) + (slab + chunk / 8) * Tile::kSlabBytes + row * kSlabRowBytes;
    return start ^ (chunk % 8 ^ row % 8) * 16;
  }
  DEVICE uint32_t plain_place(Tile& tile, int pass, int slab) const {
    return place(tile, pass, slab, column());
  }
  // Four lanes use the first chunk of their two and four the second, which avoids bank conflicts.
  DEVICE uint32_t narrow_place(Tile& tile, int pass, int slab) const {
    return place(tile, pass, slab, 2 * column() + column() / 4);
  }

  DEVICE void widen_chunk(uint32_t place, uint32_t scale) const {
    const uint4 bytes = ptx::load_shared(place);
    const bool second = column() >= 4;
    ptx::store_shared(place, widened(second ? bytes.z : bytes.x, second ? bytes.w : bytes.y, scale));
    ptx::store_shared(place ^ 16, widened(second ? bytes.x : bytes.z, second ? bytes.y : bytes.w, scale));
  }

  DEVICE static uint4 widened(uint32_t low, uint32_t high, uint32_t scale) {
    const uint4 pairs = attention::Widen<Config::kDtype>::template bytes<KvDtype::fp8>(low, high);
    if constexpr (Config::kKvDtype != KvDtype::packed) return pairs;
    const auto scaled = [&](uint32_t pair) {
      const uint32_t rest = ptx::multiply_pairs<Dtype::bf16>(pair, ptx::permute_bytes(scale, 0, 0x3232));
      return ptx::fma_pairs<Dtype::bf16>(pair, ptx::permute_bytes(scale, 0, 0x1010), rest);
    };
    return {scaled(pairs.x), scaled(pairs.y), scaled(pairs.z), scaled(pairs.w)};
  }

  uint32_t lane_;
  int first_row_, first_slab_;
  bool with_rope_;
};

}  // namespace attngen::mla
