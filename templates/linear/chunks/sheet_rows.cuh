// 64 rows of a state, which stay in a warpgroup's accumulators from a piece's start to its end: where they
// come from, and where they go.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

template <class Config>
class SheetRows {
 public:
  DEVICE SheetRows(const Params& params, const Work& work, int index)
      : params_(params), work_(work), index_(index) {
    const Problem& problem = params.problem;
    const Seat seat(work.head);
    const int first = map_row() + seat.row(0) - fragment::column(seat.lane(), 0);
    for_each_pair([&](float* pair, int half, int eight) {  // the identity, or zeros
      pair[0] = map_row() >= 0 && first + 8 * half == 8 * eight;
      pair[1] = map_row() >= 0 && first + 8 * half == 8 * eight + 1;
    });
    const bool is_split = work.piece.summary != kNotSplit;
    const int slot = is_split ? work.piece.summary : work.piece.read_slot;
    if (!params.summarises && slot != kNoSlot && index < work.sheets)
      load(is_split ? params.pieces.ends : problem.source, slot);
  }

  DEVICE int first_row() const { return work_.first_row + index_ * kSheetRows; }

  // After each chunk.
  DEVICE void store_if_due(const Span& span) {
    const Pieces& pieces = params_.pieces;
    const bool summarises = params_.summarises;
    const int last_slot = span.tokens_left ? kNoSlot
                          : summarises     ? work_.piece.summary
                                           : work_.piece.write_slot;
    NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int slot = i ? last_slot : span.checkpoint_slot;
      if (slot != kNoSlot)
        store(!summarises ? params_.problem.state : map_row() < 0 ? pieces.ends : pieces.maps, slot);
    }
    if (!Config::kSubtracts && summarises && last_slot != kNoSlot && first_row() + Seat().thread == 0)
      *reinterpret_cast<float*>(pieces.maps.address(last_slot, work_.head)) = all_decays_;
  }

 protected:
  template <class Visit>
  DEVICE void for_each_pair(Visit visit) {
    constexpr int kPairs = kPanelChannels / 4;  // of a panel
    UNROLL
    for (int i = 0; i < Config::kPanels * kPairs; ++i)
      visit(panels_[i / kPairs] + i % kPairs * 2, i % 2, i / 2);
  }

  const Params& params_;
  const Work& work_;
  float panels_[Config::kPanels][kPanelChannels / 2];
  float all_decays_ = 1;  // Mamba-2's M

 private:
  // The sheet's first row of M. It is negative in all others.
  DEVICE int map_row() const { return first_row() - round_up(params_.problem.value_dim, kSheetRows); }

  template <class Pair, class Visit>
  DEVICE void for_each_pair_in(const Reals& pool, int slot, Visit visit) {
    const Problem& problem = params_.problem;
    const Seat seat(slot);
    const int row = (map_row() < 0 ? first_row() : map_row()) + seat.row(0);
    const int rows = map_row() < 0 ? problem.value_dim : problem.key_dim;
    char* const first = pool.address(slot, work_.head, row) + seat.lane() % 4 * sizeof(Pair);
    for_each_pair([&](float* pair, int half, int eight) {
      if (row + 8 * half < rows && 8 * eight < problem.key_dim)
        visit(pair, reinterpret_cast<Pair*>(first + 8 * half * pool.strides[2])[4 * eight]);
    });
  }

  DEVICE void load(const Reals& pool, int slot) {
    const auto take = [](float* pair, float2 stored) { pair[0] = stored.x, pair[1] = stored.y; };
    if (pool.dtype == Real::fp32) return for_each_pair_in<float2>(pool, slot, take);
    for_each_pair_in<uint32_t>(
        pool, slot, [&](float* pair, uint32_t stored) { take(pair, linear::unpack(pool.dtype, stored)); });
  }

  DEVICE void store(const Reals& pool, int slot) {
    if (pool.dtype == Real::fp32) {
      for_each_pair_in<float2>(pool, slot, [](float* pair, float2& stored) { stored = {pair[0], pair[1]}; });
    } else {
      for_each_pair_in<uint32_t>(pool, slot, [&](float* pair, uint32_t& stored) {
        stored = linear::pack(pool.dtype, pair[0], pair[1]);
      });
    }
  }

  int index_;  // among the work's sheets
};

}  // namespace attngen::linear::chunks
