// 64 rows of a state, which stay in a warpgroup's accumulators from a piece's start to its end. Tokens run
// along the columns of every other accumulator, so that each is the next product's operand in registers.
#pragma once

#include "linear/chunks/values.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class Strip {
 public:
  DEVICE Strip(const Params& params, const Work& work, int index)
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
    if (!params.summarises && slot != kNoSlot && index < work.strips)
      load(is_split ? params.pieces.ends : problem.source, slot);
  }

  DEVICE int first_row() const { return work_.first_row + index_ * kStripRows; }

  // One chunk, whose values are on their way.
  DEVICE void advance(const Stage<Config>& stage, const ValueTile& values) {
    Tokens out;
    PackedTokens u, updates;
    if constexpr (Config::kSubtracts) {
      // Uᵀ = (Vᵀ - S Kᵀ) Tᵀ
      Tokens recalled;
      for_each_rounded(out, [&](const auto& rounded, int slab) {
        Products::ABt(recalled, rounded, stage.address(stage.kK) + slab, slab > 0);
        Products::ABt(out, rounded, stage.address(stage.kQ) + slab, slab > 0);
      });
      values.wait();
      Products::wait(out);
      start_solving(stage, values, recalled);
      scale_columns<kChunkTokens / 2>(stage, out, of_answer(stage));
      decay(stage);
      finish_solving(stage, recalled, u, updates);
    } else {
      // Uᵀ = Vᵀ
      for_each_rounded(out, [&](const auto& rounded, int slab) {
        Products::ABt(out, rounded, stage.address(stage.kQ) + slab, slab > 0);
      });
      values.wait();
      values.read(u);
      all_decays_ *= stage.factors.decay;
      Products::wait(out);
      scale_columns<kChunkTokens / 2>(stage, out, of_answer(stage));
      decay(stage);
      scale_columns(stage, updates, u, of_update(stage));
    }

    // Oᵀ = S Qᵀ + Uᵀ Pᵀ;  S = S decay + Uᵀ K
    Products::ABt(out, u, stage.address(stage.kP), true);
    start_update(stage, updates);
    Products::template wait<Config::kPanels>(out);
    if constexpr (!Config::kSubtracts) add_skip(stage, out, values);
    if (!params_.summarises) values.store_results<kDtype>(params_.problem, stage.factors.span, out);
    finish_update();
  }

  // The same for the delta rule's summaries, which need no results.
  DEVICE void summarise(const Stage<Config>& stage, const ValueTile& values) {
    Tokens recalled;
    PackedTokens u, updates;
    for_each_rounded(recalled, [&](const auto& rounded, int slab) {
      Products::ABt(recalled, rounded, stage.address(stage.kK) + slab, slab > 0);
    });
    values.wait();
    start_solving(stage, values, recalled);
    decay(stage);
    finish_solving(stage, recalled, u, updates);
    start_update(stage, updates);
    finish_update();
  }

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

 private:
  static constexpr Dtype kDtype = Config::kDtype;
  // Of S, that there are registers for at a time.
  static constexpr int kRoundedChannels = Config::kStrips > 1 ? kSlabChannels : kPanelChannels;

  // Has `start(rounded, slab)` start products with each part of S in turn, which ends in `last`. `slab` is
  // where the part's channels lie in a tile.
  template <class Start>
  DEVICE void for_each_rounded(Tokens& last, Start start) const {
    UNROLL
    for (int first = 0; first < Config::kKeyDim; first += kRoundedChannels) {
      if (first > 0) Products::wait(last);  // its operand's registers are needed again
      PackedBlock rounded[kRoundedChannels / kSliceChannels];
      pack(rounded, panels_[first / kPanelChannels] + first % kPanelChannels / 2);
      start(rounded, first / kSlabChannels * Square::kBytes);
    }
  }

  // `sums` goes from S Kᵀ to Uᵀ.
  DEVICE static void start_solving(const Stage<Config>& stage, const ValueTile& values, Tokens& sums) {
    Products::wait(sums);
    PackedTokens missed;
    values.read(missed);
    subtract(stage, missed, sums, of_recall(stage));
    Products::AB(sums, missed, stage.address(stage.kT), false);
  }
  DEVICE static void finish_solving(const Stage<Config>& stage, Tokens& sums, PackedTokens& u,
                                    PackedTokens& updates) {
    Products::wait(sums);
    UNROLL
    for (int block = 0; block < kBands; ++block) {
      float* const own = sums + 8 * block;
      pack_block<kDtype>(u[block], own);
      scale_columns<8>(stage, own, of_update(stage) + block * kBandRows);
      pack_block<kDtype>(updates[block], own);
    }
  }

  DEVICE void start_update(const Stage<Config>& stage, const PackedTokens& updates) {
    UNROLL
    for (int panel = 0; panel < Config::kPanels; ++panel)
      Products::AB(panels_[panel], updates, stage.address(stage.kUpdatingK) + panel * Panel::kBytes, true);
  }
  DEVICE void finish_update() {
    UNROLL
    for (auto& panel : panels_) Products::wait(panel);
  }

  // The strip's first row of M. It is negative in all others.
  DEVICE int map_row() const { return first_row() - round_up(params_.problem.value_dim, kStripRows); }

  DEVICE static const float* of_recall(const Stage<Config>& stage) {
    if constexpr (Config::kHasChannelGates)
      return stage.factors.of_key;
    else
      return stage.factors.of_recall;
  }
  DEVICE static const float* of_answer(const Stage<Config>& stage) {
    if constexpr (Config::kHasChannelGates)
      return stage.factors.of_query;
    else
      return stage.factors.of_answer;
  }
  DEVICE static const float* of_update(const Stage<Config>& stage) {
    if constexpr (Config::kHasChannelGates)
      return stage.factors.of_key;
    else
      return stage.factors.of_update;
  }

  template <int kBlocks>
  DEVICE static void pack(PackedBlock (&packed)[kBlocks], const float* values) {
    UNROLL
    for (int i = 0; i < kBlocks; ++i) pack_block<kDtype>(packed[i], values + 8 * i);
  }

  DEVICE static void scale_columns(Seat seat, PackedBlock (&scaled)[kBands],
                                   const PackedBlock (&values)[kBands], const float* factors) {
    UNROLL
    for (int i = 0; i < 4 * kBands; ++i) {
      const float2 by = seat.pair_of(factors, i / 2);
      scaled[i / 4][i % 4] = scaled_pair<kDtype>(values[i / 4][i % 4], by.x, by.y);
    }
  }
  template <int kSize>
  DEVICE static void scale_columns(Seat seat, float* values, const float* factors) {
    UNROLL
    for (int i = 0; i < kSize / 2; ++i) {
      const float2 by = seat.pair_of(factors, i / 2);
      values[2 * i] *= by.x, values[2 * i + 1] *= by.y;
    }
  }

  DEVICE static void subtract(Seat seat, PackedBlock (&values)[kBands], const float* recalled,
                              const float* factors) {
    UNROLL
    for (int i = 0; i < 4 * kBands; ++i) {
      const float2 v = ptx::unpack<kDtype>(values[i / 4][i % 4]), by = seat.pair_of(factors, i / 2);
      values[i / 4][i % 4] =
          ptx::pack<kDtype>(v.x - recalled[2 * i] * by.x, v.y - recalled[2 * i + 1] * by.y);
    }
  }

  DEVICE void decay(const Stage<Config>& stage) {
    if constexpr (Config::kHasChannelGates) {
      scale_columns<kPanelChannels / 2>(stage, panels_[0], stage.factors.decays);
    } else {
      const float by = stage.factors.decay;
      for_each_pair([&](float* pair, int, int) { pair[0] *= by, pair[1] *= by; });
    }
  }

  DEVICE void add_skip(const Stage<Config>& stage, Tokens& out, const ValueTile& tile) const {
    const Problem& problem = params_.problem;
    if (!problem.skip.data) return;
    PackedTokens values;
    tile.read(values);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float by = linear::load(problem.skip, work_.head,
                                    lesser(first_row() + stage.row(half), problem.value_dim - 1));
      UNROLL
      for (int i = half; i < 4 * kBands; i += 2) {
        const float2 v = ptx::unpack<kDtype>(values[i / 4][i % 4]);
        out[2 * i] += by * v.x, out[2 * i + 1] += by * v.y;
      }
    }
  }

  template <class Visit>
  DEVICE void for_each_pair(Visit visit) {
    constexpr int kPairs = kPanelChannels / 4;  // of a panel
    UNROLL
    for (int i = 0; i < Config::kPanels * kPairs; ++i)
      visit(panels_[i / kPairs] + i % kPairs * 2, i % 2, i / 2);
  }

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

  const Params& params_;
  const Work& work_;
  int index_;  // among the work's strips
  float panels_[Config::kPanels][kPanelChannels / 2];
  float all_decays_ = 1;  // Mamba-2's M
};

}  // namespace attngen::linear::chunks
