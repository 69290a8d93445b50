// How stored keys and queries become the operands of  S = K Qᵀ.
#pragma once

#include "device/ptx/shared.cuh"
#include "device/swizzled_tile.h"
#include "device/widen.cuh"
#include "indexer/logits/scheduler.h"

namespace attngen::indexer {

constexpr int kGroupPairs = kGroupChannels / 2;
constexpr uint32_t kFp8Signs = 0x80808080;

// Thirty-two neighbouring channels of a query or key, and their exact values in bfloat16.
//
// Lane t of a quad takes group t of a row. Its pair i stands in the matrix product where channels 8 i + 2 t
// and 8 i + 2 t + 1 would, for queries and keys alike, so no channel has to change lanes.
template <IndexFormat kFormat>
struct Group {
  static constexpr int kBytes = bytes_of(kFormat, kGroupChannels), kChunks = kBytes / 16;

  uint4 chunks[kChunks];
  uint32_t scales;  // the whole row's

  DEVICE void load(const char* row, int group) {
    UNROLL
    for (int i = 0; i < kChunks; ++i)
      chunks[i] = __ldg(reinterpret_cast<const uint4*>(row + group * kBytes) + i);
  }

  // Of an FP8 row's scale, only the sign is applied. A group past the head size must hold zeros.
  DEVICE void widen(uint32_t (&pairs)[kGroupPairs], int group, int dim) const {
    if constexpr (kFormat == IndexFormat::fp4) {
      const uint32_t exponent = group * kGroupChannels < dim ? scales >> 8 * group & 0xff : 0;
      const uint32_t words[] = {chunks[0].x, chunks[0].y, chunks[0].z, chunks[0].w};
      UNROLL
      for (int i = 0; i < kGroupPairs; ++i)
        pairs[i] = times_power_of_two(from_e2m1(words[i / 4] >> 4 * (i % 4)), exponent);
    } else {
      const uint32_t signs = scales >> 31 ? kFp8Signs : 0;
      UNROLL
      for (int i = 0; i < 2 * kChunks; ++i) {
        const uint4& chunk = chunks[i / 2];
        const uint4 wide = Widen<Dtype::bf16>::bytes<KvDtype::fp8>((i % 2 ? chunk.z : chunk.x) ^ signs,
                                                                   (i % 2 ? chunk.w : chunk.y) ^ signs);
        pairs[4 * i] = wide.x, pairs[4 * i + 1] = wide.y;
        pairs[4 * i + 2] = wide.z, pairs[4 * i + 3] = wide.w;
      }
    }
  }

 private:
  DEVICE static uint32_t times_power_of_two(uint32_t pair, uint32_t biased_exponent) {
    return ptx::multiply_pairs<Dtype::bf16>(pair, biased_exponent * 0x00800080);
  }

  // The low nibble of each half. One product copies it to where the sign belongs and to where the rest does.
  DEVICE static uint32_t from_e2m1(uint32_t word) {
    return times_power_of_two((word & 0x000f000f) * 0x1040 & 0x81c081c0, 127 + 126);
  }
};

// A lane's two keys of a band of 16, as an A in registers.
using KeyFragments = uint32_t[kGroupPairs / 2][4];

template <IndexFormat kFormat>
DEVICE void widen_keys(KeyFragments& slices, const Group<kFormat> (&keys)[2], int dim) {
  UNROLL
  for (int half = 0; half < 2; ++half) {
    uint32_t pairs[kGroupPairs];
    keys[half].widen(pairs, threadIdx.x % 4, dim);
    UNROLL
    for (int i = 0; i < kGroupPairs; ++i) slices[i / 2][i % 2 * 2 + half] = pairs[i];
  }
}

constexpr int kPanelThreads = kPanelColumns;

using WideQueries = SwizzledTile<kPanelColumns, kUsualChannels>;  // bfloat16
template <int kChannels>
using Fp8Queries = SwizzledTile<kPanelColumns, kChannels / 2>;  // a tile counts 16-bit channels

// Where a panel's columns, counted by query and then head, stand in the product. With `by_lane`, lane t of a
// quad gets the results of columns 32 t to 32 t + 31, which are all of one query.
enum class ColumnOrder { plain, by_lane };

// The magnitude of an FP8 query's scale can follow the ReLU, so it is part of the weight. Its sign cannot.
struct Weight {
  float value;
  bool has_negative_scale;
};

// Brings the queries and weights of one panel into shared memory. Each function takes 128 threads. Columns of
// heads and queries that do not exist become zeros.
template <ColumnOrder kOrder>
class Panel {
 public:
  DEVICE Panel(const Problem& problem, const Segment& segment, int index)
      : problem_(problem),
        first_row_(segment.first_row + index * problem.panel_rows()),
        end_row_(segment.first_row + segment.rows) {}

  // Of the thread's column.
  DEVICE Weight weight() const {
    const Column column = column_at(thread());
    if (!column.exists) return {};
    const Rows& weights = problem_.weights;
    const float weight = problem_.has_bf16_weights ? __uint_as_float(*of<uint16_t>(weights, column) << 16)
                                                   : *of<float>(weights, column);
    if (problem_.format != IndexFormat::fp8 || !problem_.q.scales.data) return {weight, false};
    const float scale = *of<float>(problem_.q.scales, column);
    return {weight * fabsf(scale), scale < 0};
  }

  // The caller waits for the copies.
  template <class Tile>
  DEVICE void copy(Tile& tile) const {
    static_assert(kOrder == ColumnOrder::by_lane);  // in which a thread's columns are heads of one query
    constexpr int kChunks = kUsualChannels / 16, kColumnsAtOnce = kPanelThreads / kChunks, kHeadsApart = 4;
    const int chunk = thread() % kChunks, place = thread() / kChunks;
    const Column first = column_in_product(place);
    const int heads = first.exists && 16 * chunk < problem_.dim ? problem_.heads - first.head : 0;
    const char* source = of<char>(problem_.q.values, first) + 16 * chunk;
    const uint32_t destination = ptx::shared_address(tile.bytes) + tile.offset(place, chunk);
    UNROLL
    for (int pass = 0; pass < kChunks; ++pass, source += kHeadsApart * problem_.q.values.head_stride) {
      const bool wanted = pass * kHeadsApart < heads;
      UNROLL
      for (int slab = 0; slab < Tile::kSlabs; ++slab)
        ptx::copy_async(destination + tile.offset(pass * kColumnsAtOnce, slab * kChunks),
                        wanted ? source + slab * kSlabRowBytes : problem_.q.values.data, wanted);
    }
    ptx::commit_copies();
  }

  // Negates the copied queries whose scales are negative.
  template <class Tile>
  DEVICE void apply_signs(Tile& tile) const {
    const Column column = column_in_product(thread());
    if (!column.exists || !(*of<float>(problem_.q.scales, column) < 0)) return;
    UNROLL
    for (int slab = 0; slab < Tile::kSlabs; ++slab) {
      auto* words =
          reinterpret_cast<uint32_t*>(tile.bytes + slab * Tile::kSlabBytes + thread() * kSlabRowBytes);
      NO_UNROLL
      for (int i = 0; i < kSlabRowBytes / 4; ++i) words[i] ^= kFp8Signs;
    }
  }

  template <IndexFormat kFormat>
  DEVICE void widen(WideQueries& tile, int first_byte = 0) const {
    constexpr int kGroups = kUsualChannels / kGroupChannels, kColumnsAtOnce = kPanelThreads / kGroups;
    const int group = thread() % kGroups, first_column = thread() / kGroups;
    Group<kFormat> stored[kGroups] = {};
    UNROLL
    for (int pass = 0; pass < kGroups; ++pass) {
      const Column column = column_in_product(first_column + pass * kColumnsAtOnce);
      if (!column.exists || group * kGroupChannels >= problem_.dim) continue;
      stored[pass].load(of<char>(problem_.q.values, column) + first_byte, group);
      if (kFormat == IndexFormat::fp4 || problem_.q.scales.data)
        stored[pass].scales = *of<uint32_t>(problem_.q.scales, column);
    }
    UNROLL
    for (int pass = 0; pass < kGroups; ++pass) {
      uint32_t pairs[kGroupPairs];
      stored[pass].widen(pairs, group, problem_.dim);
      UNROLL
      for (int i = 0; i < kGroupPairs; ++i) {
        const uint32_t chunk = tile.advance(tile.offset(first_column, 0), pass * kColumnsAtOnce, i);
        reinterpret_cast<uint32_t*>(tile.bytes + chunk)[group] = pairs[i];
      }
    }
  }

 private:
  struct Column {
    int row, head;
    bool exists;
  };

  DEVICE static int thread() { return threadIdx.x % kPanelThreads; }

  DEVICE Column column_at(int index) const {
    const int row = first_row_ + (index >> problem_.head_bits),
              head = index & ((1 << problem_.head_bits) - 1);
    return {row, head, row < end_row_ && head < problem_.heads};
  }

  DEVICE Column column_in_product(uint32_t place) const {
    return column_at(kOrder == ColumnOrder::plain ? place : place / 2 % 4 * 32 + place / 8 * 2 + place % 2);
  }

  template <class T>
  DEVICE const T* of(const Rows& tensor, Column column) const {
    return problem_.of_query<T>(tensor, column.row, column.head);
  }

  const Problem& problem_;
  int first_row_, end_row_;
};

}  // namespace attngen::indexer
