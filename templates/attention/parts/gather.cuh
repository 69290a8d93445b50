// Copies scattered rows of Q, K or V into a swizzled tile with cp.async. Each lane finds the address of one
// row, and the warp then shares the copying.
#pragma once

#include "attention/parts/sorted_lists.h"
#include "device/minifloat.h"
#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"
#include "device/swizzled_tile.h"
#include "device/widen.cuh"

namespace attngen::attention {

// Where a key lies in K, V and their block scales.
struct KeyPlace {
  int outer, token;  // a negative token: the key is not to be read

  // Of a place that has been checked.
  DEVICE const char* in(const Rows& rows, int kv_head) const {
    return token < 0 ? nullptr : rows.at(outer, token, kv_head);
  }

  template <class Config>
  DEVICE bool is_bad(const Problem& problem) const {
    return Config::kPaged != Option::off && uint32_t(outer) >= problem.page_limit;
  }

  // Apart from `locate_key`, so that the page id may be in flight until it is needed. It has no branch, so a
  // bad page, which is never 0, is only noted, for `report_page`.
  template <class Config>
  DEVICE void check(const Problem& problem, Tile& tile, int& bad_page) {
    const bool is_outside = is_bad<Config>(problem);
    if (is_outside) tile.spoil();
    if (is_outside & (token >= 0)) bad_page = outer;
    token = is_outside ? -1 : token;
  }
};

DEVICE void report_page(const Problem& problem, int request, int& bad_page) {
  if (bad_page == 0) return;
  problem.alarm.raise(Demand::page_table, request, bad_page);
  bad_page = 0;
}

template <class Config>
DEVICE KeyPlace locate_key(const Problem& problem, const Sequence& sequence, KeySpan span, int column) {
  const int key = span.first + column;
  if (key >= span.end) return {0, -1};
  const int slot = sequence.kv_first + (Config::kRing != Option::off ? problem.ring.slot(key) : key);
  if (!enabled(Config::kPaged, problem.page_table.data)) return {sequence.index, slot};
  int owner = sequence.index;
  if (enabled(Config::kBeams, problem.cache_indirection.data)) {
    const bool has_column = slot < problem.beam_slots;
    const int beam = has_column ? problem.cache_indirection.at(owner, slot) : -1;
    if (uint32_t(beam) >= uint32_t(problem.beams)) {
      problem.alarm.raise(has_column ? Demand::beam : Demand::beam_slot, owner, has_column ? beam : slot);
      return {-1, -1};
    }
    owner += beam - owner % problem.beams;
  }
  return {problem.page_table.at(owner, problem.page_size.quotient(slot)), problem.page_size.remainder(slot)};
}

// The key in a column of a step of a prefill tile.
template <class Config>
DEVICE KeyPlace locate_column(const Problem& problem, const Tile& tile, KeySpan span, int column) {
  if constexpr (Config::kFollowsSortedLists) {
    if (span.first + column >= span.end) return {0, -1};
    return locate_key<Config>(problem, tile.sequence,
                              {listed_key(problem, tile, span.first + column), tile.sequence.kv_len}, 0);
  }
  return locate_key<Config>(problem, tile.sequence, span, column);
}

// How a warp covers kRows rows of kPieces pieces each: up to eight lanes share a row.
template <int kRows, int kPieces>
struct LaneGrid {
  static constexpr int kLanesPerRow = lesser(kPieces, 8), kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass), kRounds = ceil_div(kPieces, kLanesPerRow);
  static_assert(kRows <= 32 && 32 % kLanesPerRow == 0);

  DEVICE static int row(int pass) { return pass * kRowsPerPass + ptx::lane() / kLanesPerRow; }
  DEVICE static int piece(int round) { return round * kLanesPerRow + ptx::lane() % kLanesPerRow; }
  DEVICE static bool has_work(int pass, int round) {
    return (kRows % kRowsPerPass == 0 || row(pass) < kRows) &&
           (kPieces % kLanesPerRow == 0 || piece(round) < kPieces);
  }
};

// One warp's kWarpRows rows of a tile. Null rows and channels past the head size become zeros. A quantised
// row lands at the start of its final place and is widened there, so that no register holds data in flight.
template <class Buffer, int kWarpRows, Dtype kDtype, KvDtype kFormat = KvDtype::same>
class RowGather {
 public:
  DEVICE RowGather(Buffer& buffer, int first_row)
      : buffer_(ptx::shared_address(&buffer)), first_row_(first_row) {}

  // Lane i passes the address of row i. Neighbouring bytes must land side by side, or L2 is asked for each
  // twice.
  DEVICE void start(const char* lane_row, int channels) const {
    using Grid = LaneGrid<kWarpRows, Buffer::kChannels / kCopyChannels>;
    const uint32_t first = place(Grid::row(0), Grid::piece(0));
    UNROLL
    for (int pass = 0; pass < Grid::kPasses; ++pass) {
      const char* row = ptx::pointer_of_lane(lane_row, Grid::row(pass));
      UNROLL
      for (int round = 0; round < Grid::kRounds; ++round) {
        if (!Grid::has_work(pass, round)) continue;
        ptx::copy_async(Buffer::advance(first, pass * Grid::kRowsPerPass, round * Grid::kLanesPerRow),
                        row + Grid::piece(0) * 16 + round * Grid::kLanesPerRow * 16,
                        row && Grid::piece(round) * kCopyChannels < channels);
      }
    }
  }

  // Lane i passes the address of row i's block scales. They land behind its codes, as the words that hold
  // them.
  DEVICE void start_scales(const char* lane_scales, int channels) const {
    if (!lane_scales || ptx::lane() >= kWarpRows) return;
    const int lead = misalignment(lane_scales), bytes = lead + channels / kFp4BlockChannels;
    UNROLL
    for (int at = 0; at < kMostScaleLead + Buffer::kChannels / kFp4BlockChannels; at += 4) {
      if (at < bytes)
        ptx::copy_word_async(scale_place(ptx::lane(), at), lane_scales - lead + at, lesser(bytes - at, 4));
    }
  }

  // Call once this thread's copies have landed. For NVFP4, lane i passes the address of row i's block scales.
  DEVICE void finish(const char* lane_scales, Fp8Widening fp8 = E4m3::widening(kDtype)) const {
    if constexpr (kFormat != KvDtype::same) {
      static_assert(kWarpRows % Wide::kRowsPerPass == 0 &&
                    Buffer::kChannels % (16 * Wide::kLanesPerRow) == 0);
      __syncwarp();
      UNROLL
      for (int pass = 0; pass < Wide::kPasses; pass += kPassesAtOnce)
        widen(pass, misalignment(lane_scales), fp8);
    }
  }

 private:
  static constexpr int kCopyChannels = kFormat == KvDtype::same ? 8 : kFormat == KvDtype::nvfp4 ? 32 : 16;
  static constexpr int kMostScaleLead = 2;                   // block scales are aligned to two bytes
  using Wide = LaneGrid<kWarpRows, Buffer::kChannels / 16>;  // a lane widens 16 channels at a time
  static constexpr int kPassesAtOnce = Wide::kPasses % 2 == 0 && Wide::kRounds == 1 ? 2 : 1;

  DEVICE uint32_t place(int row, int chunk) const {
    return buffer_ + Buffer::offset(first_row_ + row, chunk);
  }

  DEVICE uint32_t scale_place(int row, int byte) const {
    return place(row, Buffer::kChannels / kCopyChannels + byte / 16) + byte % 16;
  }
  DEVICE static int misalignment(const char* scales) {
    return reinterpret_cast<uintptr_t>(scales) & kMostScaleLead;
  }

  DEVICE void widen(int first_pass, int lane_lead, Fp8Widening fp8) const {
    uint4 narrow[kPassesAtOnce][Wide::kRounds];
    UNROLL
    for (int i = 0; i < kPassesAtOnce; ++i) {
      UNROLL
      for (int round = 0; round < Wide::kRounds; ++round) {
        narrow[i][round] = load_narrow(first_pass + i, round, lane_lead);
      }
    }
    __syncwarp();
    // Lanes four apart work in different slabs; starting with different halves keeps them in different banks.
    const bool upper_first = Wide::piece(0) >= 4;
    const uint32_t first = place(Wide::row(0), 2 * Wide::piece(0) + upper_first);
    UNROLL
    for (int i = 0; i < kPassesAtOnce; ++i) {
      UNROLL
      for (int round = 0; round < Wide::kRounds; ++round) {
        const int rows = (first_pass + i) * Wide::kRowsPerPass, chunks = 2 * round * Wide::kLanesPerRow;
        ptx::store_shared(Buffer::advance(first, rows, chunks),
                          widen_half(narrow[i][round], upper_first, fp8));
        ptx::store_shared(Buffer::advance(first ^ 16, rows, chunks),
                          widen_half(narrow[i][round], !upper_first, fp8));
      }
    }
  }

  // For NVFP4, the two words of codes and then the block scale.
  DEVICE uint4 load_narrow(int pass, int round, int lane_lead) const {
    const int rows = pass * Wide::kRowsPerPass;
    if constexpr (kFormat == KvDtype::nvfp4) {
      const uint32_t first = place(Wide::row(0), Wide::piece(0) / 2) + Wide::piece(0) % 2 * 8;
      const uint2 codes = ptx::load_shared_pair(Buffer::advance(first, rows, round * Wide::kLanesPerRow / 2));
      // Where nothing was copied the codes are 0, and any byte widens to a finite scale.
      const int at = ptx::broadcast(lane_lead, Wide::row(pass)) + Wide::piece(round);
      return {codes.x, codes.y, ptx::load_shared_byte(scale_place(Wide::row(pass), at))};
    } else {
      return ptx::load_shared(
          Buffer::advance(place(Wide::row(0), Wide::piece(0)), rows, round * Wide::kLanesPerRow));
    }
  }

  DEVICE static uint4 widen_half(uint4 piece, bool upper, Fp8Widening fp8) {
    if constexpr (kFormat == KvDtype::nvfp4) {
      return Widen<kDtype>::nibbles(upper ? piece.y : piece.x, piece.z);
    } else {
      return Widen<kDtype>::template bytes<kFormat>(upper ? piece.z : piece.x, upper ? piece.w : piece.y,
                                                    fp8);
    }
  }

  uint32_t buffer_;
  int first_row_;
};

enum class Side { keys, values };

// A RowGather of K or V. Lane i passes the place of row i. With kKeepsBytes, 8-bit channels are not widened.
template <class Config, Side kSide, class Buffer, int kWarpRows, bool kKeepsBytes = false>
class KvGather {
 public:
  DEVICE KvGather(const Problem& problem, Buffer& buffer, int first_row)
      : problem_(problem), rows_(buffer, first_row) {}

  DEVICE const char* row(KeyPlace place, int kv_head) const {
    return place.in(kSide == Side::keys ? problem_.k : problem_.v, kv_head);
  }
  DEVICE void start(KeyPlace place, int kv_head) const { start(place, kv_head, row(place, kv_head)); }
  DEVICE void start(KeyPlace place, int kv_head, const char* row) const {
    rows_.start(row, channels());
    if constexpr (kFormat == KvDtype::nvfp4) rows_.start_scales(block_scales(place, kv_head), channels());
  }
  DEVICE void finish(KeyPlace place, int kv_head) const {
    rows_.finish(block_scales(place, kv_head),
                 Config::kIs8Bit ? E4m3::widening(Config::kDtype) : problem_.cache_widening);
  }

 private:
  static constexpr KvDtype kFormat = kKeepsBytes           ? KvDtype::same
                                     : kSide == Side::keys ? Config::kKeyFormat
                                                           : Config::kValueFormat;

  DEVICE int channels() const {
    return (kSide == Side::keys ? problem_.head_dim.qk : problem_.head_dim.v) / (kKeepsBytes ? 2 : 1);
  }
  DEVICE const char* block_scales(KeyPlace place, int kv_head) const {
    return place.in(kSide == Side::keys ? problem_.k_block_scales : problem_.v_block_scales, kv_head);
  }

  const Problem& problem_;
  RowGather<Buffer, kWarpRows, Config::kDtype, kFormat> rows_;
};

// A RowGather of Q.
template <class Config, class Buffer, int kWarpRows>
class QueryGather {
 public:
  DEVICE QueryGather(Buffer& buffer, int first_row) : rows_(buffer, first_row), first_row_(first_row) {}

  DEVICE void start(const Problem& problem, const Tile& tile) const {
    const Query query = tile.query(first_row_ + ptx::lane());
    rows_.start(tile.is_real(query) ? tile.address(problem.q, query) : nullptr, problem.head_dim.qk);
  }
  DEVICE void finish() const { rows_.finish(nullptr); }

 private:
  RowGather<Buffer, kWarpRows, Config::kDtype, Config::kQueryFormat> rows_;
  int first_row_;
};

}  // namespace attngen::attention
