// Takes a sheet of a state through a chunk. Tokens run along the columns of every other accumulator, so that
// each is the next product's operand in registers.
#pragma once

#include "linear/chunks/sheet_rows.cuh"
#include "linear/chunks/values.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products, class Values>
class Sheet : public SheetRows<Config> {
  using Rows = SheetRows<Config>;
  using Rows::all_decays_, Rows::for_each_pair, Rows::panels_;

 public:
  // One chunk, whose values have come or are on their way. It sends for the next one's.
  DEVICE void advance(const Params& params, const Stage<Config>& stage, const Values& values,
                      bool awaits_values) {
    Tokens out;
    PackedTokens u, updates;
    if constexpr (Config::kSubtracts) {
      // Uᵀ = (Vᵀ - S Kᵀ) Tᵀ
      Tokens recalled;
      for_each_rounded<kRoundedChannels>(out, [&](const auto& rounded, int slab) {
        Products::ABt(recalled, rounded, stage.address(stage.kK) + slab, slab > 0);
        Products::ABt(out, rounded, stage.address(stage.kQ) + slab, slab > 0);
      });
      if (awaits_values) values.make_ready(stage.factors.span);
      Products::wait(out), Products::wait(recalled);
      PackedTokens missed;
      find_missed(missed, stage, values, recalled);
      Products::AB(recalled, missed, stage.address(stage.kT), false);
      scale_columns<kChunkTokens / 2>(stage, out, of_answer(stage));
      decay(stage);
      finish_solving(stage, recalled, u, updates);
    } else {
      // Uᵀ = Vᵀ
      for_each_rounded<kRoundedChannels>(out, [&](const auto& rounded, int slab) {
        Products::ABt(out, rounded, stage.address(stage.kQ) + slab, slab > 0);
      });
      if (awaits_values) values.make_ready(stage.factors.span);
      values.read(u);
      all_decays_ *= stage.factors.decay;
      scale_columns(stage, updates, u, of_update(stage));
      Products::wait(out);
      scale_columns<kChunkTokens / 2>(stage, out, of_answer(stage));
      decay(stage);
    }

    // Oᵀ = S Qᵀ + Uᵀ Pᵀ;  S = S decay + Uᵀ K
    Products::ABt(out, u, stage.address(stage.kP), true);
    start_update(stage, updates);
    Products::template wait<Config::kPanels>(out);
    if constexpr (!Config::kSubtracts) add_skip(params.problem, stage, out, values);
    if (Config::kSheets > 1 || !params.summarises)
      values.template store_results<kDtype>(params.problem, stage.factors.span, out);
    values.start_loading_next(params.problem, stage.factors.span);
    finish_update();
  }

  // The same for a chunk of the delta rule that needs no results.
  DEVICE void summarise(const Params& params, const Stage<Config>& stage, const Values& values,
                        bool awaits_values) {
    Tokens recalled;
    PackedTokens u, updates;
    for_each_rounded<kPanelChannels>(recalled, [&](const auto& rounded, int slab) {
      Products::ABt(recalled, rounded, stage.address(stage.kK) + slab, slab > 0);
    });
    if (awaits_values) values.make_ready(stage.factors.span);
    Products::wait(recalled);
    PackedTokens missed;
    find_missed(missed, stage, values, recalled);
    Products::AB(recalled, missed, stage.address(stage.kT), false);
    decay(stage);
    finish_solving(stage, recalled, u, updates);
    start_update(stage, updates);
    values.start_loading_next(params.problem, stage.factors.span);
    finish_update();
  }

 private:
  static constexpr Dtype kDtype = Config::kDtype;
  // Of S, that there are registers for beside two products.
  static constexpr int kRoundedChannels = Config::kSheets > 1 ? kSlabChannels : kPanelChannels;

  // Has `start(rounded, slab)` start products with each part of S in turn, which ends in `last`. `slab` is
  // where the part's channels lie in a tile.
  template <int kChannels, class Start>
  DEVICE void for_each_rounded(Tokens& last, Start start) {
    UNROLL
    for (int first = 0; first < Config::kKeyDim; first += kChannels) {
      // Its operand's registers are needed again, so the rounding must not move ahead either.
      if (first > 0) Products::wait(last), Products::wait(panels_[first / kPanelChannels]);
      PackedBlock rounded[kChannels / kSliceChannels];
      pack(rounded, panels_[first / kPanelChannels] + first % kPanelChannels / 2);
      start(rounded, first / kSlabChannels * Square::kBytes);
    }
  }

  // Vᵀ - S Kᵀ
  DEVICE static void find_missed(PackedTokens& missed, const Stage<Config>& stage, const Values& values,
                                 const Tokens& recalled) {
    UNROLL
    for (int block = 0; block < kBands; ++block) {
      values.read(missed[block], block);
      subtract(stage, missed[block], recalled + 8 * block, of_recall(stage) + block * kBandRows);
    }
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

  DEVICE static void scale_columns(Seat seat, PackedTokens& scaled, const PackedTokens& values,
                                   const float* factors) {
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

  DEVICE static void subtract(Seat seat, PackedBlock& values, const float* recalled, const float* factors) {
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 v = ptx::unpack<kDtype>(values[i]), by = seat.pair_of(factors, i / 2);
      values[i] = ptx::pack<kDtype>(v.x - recalled[2 * i] * by.x, v.y - recalled[2 * i + 1] * by.y);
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

  DEVICE void add_skip(const Problem& problem, const Stage<Config>& stage, Tokens& out,
                       const Values& tile) const {
    const Span& span = stage.factors.span;
    if (!problem.skip.data) return;
    PackedTokens values;
    tile.read(values);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float by = linear::load(
          problem.skip, span.head, lesser(tile.first_channel(span) + stage.row(half), problem.value_dim - 1));
      UNROLL
      for (int i = half; i < 4 * kBands; i += 2) {
        const float2 v = ptx::unpack<kDtype>(values[i / 4][i % 4]);
        out[2 * i] += by * v.x, out[2 * i + 1] += by * v.y;
      }
    }
  }
};

}  // namespace attngen::linear::chunks
