// Gives each element of an accumulator a statistic of its query.
#pragma once

#include "attention/backward/problem.h"
#include "device/ptx/shared.cuh"
#include "device/softmax.cuh"

namespace attngen::backward {

// Of streamed queries, in shared memory.
template <int kWidth>
struct ColumnStatistics {
  uint32_t address;

  template <class Visit>
  DEVICE void for_each(Statistic which, Visit visit) const {
    UNROLL
    for (int slot = 0; slot < kWidth / 4; slot += 4) {
      const uint4 four =
          ptx::load_shared(address + 4 * (int(which) * kWidth + 4 * slot) + ptx::lane() % 4 * 16);
      const uint32_t words[] = {four.x, four.y, four.z, four.w};
      UNROLL
      for (int i = 0; i < 8; ++i) visit(2 * slot + i, __uint_as_float(words[i / 4 * 2 + i % 2]));
    }
  }
};

// In the workspace, for a row of an item that holds queries.
DEVICE float& statistic_of(const Params& params, const Item& item, int row, Statistic which) {
  const uint32_t token = item.first + row, rows = params.schedule.slot_rows;
  const int64_t place = int64_t{item.first_slot + int(token / rows)} * params.problem.forward.heads;
  return params.schedule.statistics[((place + item.first_head) * kStatistics + int(which)) * rows +
                                    statistic_place(token % rows)];
}

// Of held queries. Registers hold all but the maxima, which few calls need.
template <int kWidth>
class RowStatistics {
 public:
  DEVICE RowStatistics(const Params& params, const Item& item, int first_row)
      : params_(params), item_(item), first_row_(first_row) {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      values_[int(Statistic::lse)][half] = load(Statistic::lse, half, -ATTNGEN_MINUS_INFINITY);
      values_[int(Statistic::delta)][half] = load(Statistic::delta, half, 0);
    }
  }

  template <class Visit>
  DEVICE void for_each(Statistic which, Visit visit) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float value = which == Statistic::maximum ? load(which, half, 0) : values_[int(which)][half];
      UNROLL
      for (int slot = 0; slot < kWidth / 4; ++slot) visit(fragment::element(half, slot), value);
    }
  }

 private:
  DEVICE float load(Statistic which, int half, float of_padding) const {
    const int row = first_row_ + fragment::row(ptx::lane(), half);
    return row < item_.count ? statistic_of(params_, item_, row, which) : of_padding;
  }

  const Params& params_;
  const Item& item_;
  int first_row_;
  float values_[2][2];
};

}  // namespace attngen::backward
