// 64 rows of a state, which stay in a warpgroup's accumulators from a piece's start to its end: where they
// come from, and where they go.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

template <class Config>
class SheetRows {
 public:
  // These two take the sheet's `index` among those of the span.
  DEVICE void start(const Params& params, const Span& span, int index) {
    const Place place(params.problem, span, index);
    const Seat seat(span.head);
    const int first = place.map_row + seat.row(0) - fragment::column(seat.lane(), 0);
    for_each_pair([&](float* pair, int half, int eight) {  // the identity, or zeros
      pair[0] = place.map_row >= 0 && first + 8 * half == 8 * eight;
      pair[1] = place.map_row >= 0 && first + 8 * half == 8 * eight + 1;
    });
    const bool is_split = span.piece->summary != kNotSplit;
    const int slot = is_split ? span.piece->summary : span.piece->read_slot;
    if (!params.summarises && slot != kNoSlot && index < span.sheets)
      load(is_split ? params.pieces.ends : params.problem.source, slot, place);
  }

  // At a checkpoint, or at the piece's end.
  DEVICE void store(const Params& params, const Span& span, int index) {
    const Place place(params.problem, span, index);
    const Pieces& pieces = params.pieces;
    const bool summarises = params.summarises;
    const int last_slot = span.tokens_left ? kNoSlot
                          : summarises     ? span.piece->summary
                                           : span.piece->write_slot;
    NO_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int slot = i ? last_slot : span.checkpoint_slot;
      if (slot != kNoSlot)
        store(!summarises         ? params.problem.state
              : place.map_row < 0 ? pieces.ends
                                  : pieces.maps,
              slot, place);
    }
    if (!Config::kSubtracts && summarises && last_slot != kNoSlot && place.first_row + Seat().thread == 0)
      *reinterpret_cast<float*>(pieces.maps.address(last_slot, span.head)) = all_decays_;
  }

 protected:
  template <class Visit>
  DEVICE void for_each_pair(Visit visit) {
    constexpr int kPairs = kPanelChannels / 4;  // of a panel
    UNROLL
    for (int i = 0; i < Config::kPanels * kPairs; ++i)
      visit(panels_[i / kPairs] + i % kPairs * 2, i % 2, i / 2);
  }

  float panels_[Config::kPanels][kPanelChannels / 2];
  float all_decays_ = 1;  // Mamba-2's M

 private:
  struct Place {
    const Problem& problem;
    int head, first_row;
    int map_row;  // the sheet's first row of M. It is negative in all others

    DEVICE Place(const Problem& problem, const Span& span, int index)
        : problem(problem),
          head(span.head),
          first_row(span.first_row + index * kSheetRows),
          map_row(first_row - round_up(problem.value_dim, kSheetRows)) {}
  };

  template <class Pair, class Visit>
  DEVICE void for_each_pair_in(const Reals& pool, int slot, const Place& place, Visit visit) {
    const Problem& problem = place.problem;
    const Seat seat(slot);
    const int row = (place.map_row < 0 ? place.first_row : place.map_row) + seat.row(0);
    const int rows = place.map_row < 0 ? problem.value_dim : problem.key_dim;
    char* const first = pool.address(slot, place.head, row) + seat.lane() % 4 * sizeof(Pair);
    const int channels[] = {row < rows ? problem.key_dim : 0, row + 8 < rows ? problem.key_dim : 0};
    Pair* const starts[] = {reinterpret_cast<Pair*>(first),
                            reinterpret_cast<Pair*>(first + 8 * pool.strides[2])};
    for_each_pair([&](float* pair, int half, int eight) {
      visit(pair, starts[half] + 4 * eight, 8 * eight < channels[half]);
    });
  }

  DEVICE void load(const Reals& pool, int slot, const Place& place) {
    if (pool.dtype == Real::fp32) {
      return for_each_pair_in<float2>(pool, slot, place, [](float* pair, const float2* stored, bool exists) {
        if (!exists) return;
        const float2 both = *stored;
        pair[0] = both.x, pair[1] = both.y;
      });
    }
    for_each_pair_in<uint32_t>(pool, slot, place, [&](float* pair, const uint32_t* stored, bool exists) {
      const float2 wide = linear::unpack(pool.dtype, exists ? *stored : 0);
      pair[0] = wide.x, pair[1] = wide.y;
    });
  }

  DEVICE void store(const Reals& pool, int slot, const Place& place) {
    if (pool.dtype == Real::fp32) {
      return for_each_pair_in<float2>(pool, slot, place, [](float* pair, float2* stored, bool exists) {
        if (exists) *stored = {pair[0], pair[1]};
      });
    }
    for_each_pair_in<uint32_t>(pool, slot, place, [&](float* pair, uint32_t* stored, bool exists) {
      const uint32_t packed = linear::pack(pool.dtype, pair[0], pair[1]);
      if (exists) *stored = packed;
    });
  }
};

}  // namespace attngen::linear::chunks
