// Brings the queries and weights of one panel into shared memory. Each function takes 128 threads.
#pragma once

#include "device/ptx/shared.cuh"
#include "device/swizzled_tile.h"
#include "indexer/logits/group.cuh"
#include "indexer/logits/walk.h"

namespace attngen::indexer {

constexpr int kPanelThreads = kPanelColumns;

using WideQueries = SwizzledTile<kPanelColumns, kMaxChannels>;     // bfloat16
using Fp8Queries = SwizzledTile<kPanelColumns, kMaxChannels / 2>;  // a tile counts 16-bit channels

// Where a panel's columns, counted by query and then head, stand in the product. With `by_lane`, lane t of a
// quad gets the results of columns 32 t to 32 t + 31, which are all of one query.
enum class ColumnOrder { plain, by_lane };

// The size of an FP8 query's scale can follow the ReLU, so it is part of the weight. Its sign cannot.
struct Weight {
  float value;
  bool has_negative_scale;
};

// Columns of heads and queries that do not exist become zeros.
template <ColumnOrder kOrder>
class Panel {
 public:
  DEVICE Panel(const Problem& problem, const Work& work, int index)
      : problem_(problem),
        first_row_(work.first_row + index * problem.panel_rows()),
        end_row_(work.first_row + work.rows) {}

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
  DEVICE void copy(Fp8Queries& tile) const {
    constexpr int kChunks = kMaxChannels / 16;
    const int chunk = thread() % kChunks;
    UNROLL
    for (int pass = 0; pass < kChunks; ++pass) {
      const int index = pass * (kPanelThreads / kChunks) + thread() / kChunks;
      const Column column = column_in_product(index);
      const bool wanted = column.exists && 16 * chunk < problem_.dim;
      ptx::copy_async(ptx::shared_address(tile.bytes) + tile.offset(index, chunk),
                      wanted ? of<char>(problem_.q.values, column) + 16 * chunk : problem_.q.values.data,
                      wanted);
    }
    ptx::commit_copies();
  }

  // Negates the copied queries whose scales are negative.
  DEVICE void apply_signs(Fp8Queries& tile) const {
    const Column column = column_in_product(thread());
    if (!column.exists || !(*of<float>(problem_.q.scales, column) < 0)) return;
    uint32_t* words = reinterpret_cast<uint32_t*>(tile.bytes + thread() * kMaxChannels);
    NO_UNROLL
    for (int i = 0; i < kMaxChannels / 4; ++i) words[i] ^= kFp8Signs;
  }

  template <IndexFormat kFormat>
  DEVICE void widen(WideQueries& tile) const {
    constexpr int kGroups = kMaxChannels / kGroupChannels, kColumnsAtOnce = kPanelThreads / kGroups;
    const int group = thread() % kGroups, first_column = thread() / kGroups;
    Group<kFormat> stored[kGroups] = {};
    UNROLL
    for (int pass = 0; pass < kGroups; ++pass) {
      const Column column = column_in_product(first_column + pass * kColumnsAtOnce);
      if (!column.exists || group * kGroupChannels >= problem_.dim) continue;
      stored[pass].load(of<char>(problem_.q.values, column), group);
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
