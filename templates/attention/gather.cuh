// Copies scattered rows of Q, K or V into a swizzled tile with cp.async. Each lane finds the address of one row,
// and the warp then shares the copying.
#pragma once

#include "attention/tile.h"
#include "attention/widen.cuh"
#include "common/swizzled_tile.h"
#include "ptx/shared.cuh"
#include "ptx/warp.cuh"

namespace attngen::attention {

// Where a key lies in K, V and their block scales.
struct KeyPlace {
  int outer, token;  // a negative token: the key is not to be read

  DEVICE const char* in(const Rows& rows, int kv_head) const {
    return token < 0 ? nullptr : rows.at(outer, token, kv_head);
  }
};

template <class Config>
DEVICE KeyPlace locate_key(const Problem& problem, const Sequence& sequence, KeySpan span, int column) {
  const int key = span.first + column;
  if (!span.holds(key)) return {0, -1};
  const int slot = sequence.kv_first + (Config::kRing != Option::off ? problem.ring.slot(key) : key);
  if (!enabled(Config::kPaged, problem.page_table.data)) return {sequence.index, slot};
  int owner = sequence.index;
  if (enabled(Config::kBeams, problem.cache_indirection.data)) {
    owner += problem.cache_indirection.at(owner, slot) - owner % problem.beams;
  }
  return {problem.page_table.at(owner, problem.page_size.quotient(slot)), problem.page_size.remainder(slot)};
}

// One warp's kWarpRows rows of a tile. Null rows and channels past the head size become zeros. Quantised rows land
// in their final place but narrow; once they have, the same lanes widen them, so no register holds data in flight.
template <class Buffer, int kWarpRows, Dtype kDtype, KvDtype kFormat = KvDtype::same>
class RowGather {
 public:
  DEVICE RowGather(Buffer& buffer, int first_row) {
    const int chunk = kQuantized ? 2 * first_piece() + upper_chunk_first() : first_piece();
    start_ = ptx::shared_address(&buffer) + Buffer::offset(first_row + ptx::lane() / kLanesPerRow, chunk);
  }

  // Lane i passes the address of row i.
  DEVICE void start(const char* lane_row, int channels) const {
    UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      const char* row = share(lane_row, pass);
      UNROLL for (int piece = 0; piece < kPieces; piece += kLanesPerRow) {
        if (kPieces % kLanesPerRow != 0 && first_piece() + piece >= kPieces) continue;
        ptx::copy_async<kPieceBytes>(place(pass, piece), row + first_piece() * kPieceBytes + piece * kPieceBytes,
                                     wanted(row, piece, channels));
      }
    }
  }

  // Call once this thread's copies have landed. For NVFP4, lane i passes the address of row i's block scales.
  DEVICE void finish(const char* lane_scales, int channels) const {
    if constexpr (kQuantized) {
      // The upper limit on unrolling keeps a producer within its few registers.
      UNROLL for (int first = 0; first < kPasses; first += kPassesAtOnce) widen(first, lane_scales, channels);
    }
  }

 private:
  static constexpr bool kQuantized = kFormat != KvDtype::same;
  static constexpr int kPieceChannels = kQuantized ? 16 : 8, kPieceBytes = kFormat == KvDtype::nvfp4 ? 8 : 16;
  static constexpr int kPieces = Buffer::kChannels / kPieceChannels;
  static constexpr int kLanesPerRow = lesser(kPieces, 8), kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = kWarpRows / kRowsPerPass;
  static constexpr int kRounds = ceil_div(kPieces, kLanesPerRow);
  static constexpr int kPassesAtOnce = kPasses % 2 == 0 && kRounds == 1 ? 2 : 1;
  static_assert(kWarpRows <= 32 && kWarpRows % kRowsPerPass == 0);
  static_assert(!kQuantized || kPieces % kLanesPerRow == 0);

  DEVICE static int first_piece() { return ptx::lane() % kLanesPerRow; }
  // Lanes four apart work in different slabs; starting at different chunks keeps them in different banks.
  DEVICE static bool upper_chunk_first() { return first_piece() >= 4; }
  DEVICE static const char* share(const char* lane_pointer, int pass) {
    return ptx::pointer_of_lane(lane_pointer, pass * kRowsPerPass + ptx::lane() / kLanesPerRow);
  }
  DEVICE static bool wanted(const char* row, int piece, int channels) {
    return row && (first_piece() + piece) * kPieceChannels < channels;
  }
  DEVICE uint32_t place(int pass, int piece) const {
    return Buffer::step(start_, pass * kRowsPerPass, piece * kPieceChannels / kChunkChannels);
  }

  DEVICE void widen(int first_pass, const char* lane_scales, int channels) const {
    uint4 narrow[kPassesAtOnce][kRounds];
    UNROLL for (int i = 0; i < kPassesAtOnce; ++i) {
      const char* scales = kFormat == KvDtype::nvfp4 ? share(lane_scales, first_pass + i) : nullptr;
      UNROLL for (int round = 0; round < kRounds; ++round) {
        const int piece = round * kLanesPerRow;
        narrow[i][round] = ptx::load_shared(place(first_pass + i, piece));
        if constexpr (kFormat == KvDtype::nvfp4) {
          narrow[i][round].z = wanted(scales, piece, channels) ? __ldg(scales + first_piece() + piece) : 0;
        }
      }
    }
    UNROLL for (int i = 0; i < kPassesAtOnce; ++i) {
      UNROLL for (int round = 0; round < kRounds; ++round) {
        const uint32_t address = place(first_pass + i, round * kLanesPerRow);
        ptx::store_shared(address, widen_half(narrow[i][round], upper_chunk_first()));
        ptx::store_shared(address ^ 16, widen_half(narrow[i][round], !upper_chunk_first()));
      }
    }
  }

  DEVICE static uint4 widen_half(uint4 piece, bool upper) {
    if constexpr (kFormat == KvDtype::nvfp4) {
      return Widen<kDtype>::nibbles(upper ? piece.y : piece.x, piece.z);
    } else {
      return Widen<kDtype>::template bytes<kFormat>(upper ? piece.z : piece.x, upper ? piece.w : piece.y);
    }
  }

  uint32_t start_;
};

enum class Side { keys, values };

// A RowGather of K or V. Lane i passes the place of row i.
template <class Config, Side kSide, class Buffer, int kWarpRows>
class KvGather {
 public:
  DEVICE KvGather(const Problem& problem, Buffer& buffer, int first_row)
      : problem_(problem), rows_(buffer, first_row) {}

  DEVICE void start(KeyPlace place, int kv_head) const {
    rows_.start(place.in(kSide == Side::keys ? problem_.k : problem_.v, kv_head), channels());
    if constexpr (Config::kKvDtype == KvDtype::nvfp4) {
      if (const char* scales = block_scales(place, kv_head)) ptx::prefetch_to_l1(scales);
    }
  }
  DEVICE void finish(KeyPlace place, int kv_head) const { rows_.finish(block_scales(place, kv_head), channels()); }

 private:
  DEVICE int channels() const { return kSide == Side::keys ? problem_.head_dim.qk : problem_.head_dim.v; }
  DEVICE const char* block_scales(KeyPlace place, int kv_head) const {
    return place.in(kSide == Side::keys ? problem_.k_block_scales : problem_.v_block_scales, kv_head);
  }

  const Problem& problem_;
  RowGather<Buffer, kWarpRows, Config::kDtype, Config::kKvDtype> rows_;
};

// Starts the copy of the warp's rows of Q.
template <class Config, int kWarpRows, class Buffer>
DEVICE void gather_queries(const Problem& problem, const Tile& tile, Buffer& buffer, int first_row) {
  const Query query = tile.query(first_row + ptx::lane());
  const char* row = tile.is_real(query) ? tile.address(problem.q, query) : nullptr;
  RowGather<Buffer, kWarpRows, Config::kDtype>(buffer, first_row).start(row, problem.head_dim.qk);
}

}  // namespace attngen::attention
