// The sheets of a state that one warpgroup carries through a piece: kCarried, from the span's `first` on.
#pragma once

#include "linear/chunks/sheet.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products, int kCarried>
class State {
 public:
  // With the piece's first span, which has the `first` sheet.
  DEVICE State(const Params& params, Stages<Config>& stages, const Span& span, int first)
      : params_(params), stages_(stages), first_(first), count_(ptx::uniform(span.sheets) - first) {
    for_each_sheet([&](auto&, int index) {
      values_of(index, Seat(span.count)).start_loading(params.problem, span, span.row, span.count);
    });
    UNROLL
    for (int i = 0; i < kCarried; ++i) sheets_[i].start(params, span, first + i);
  }

  // One chunk. The stage is not needed afterwards.
  DEVICE void advance(const Stage<Config>& stage) {
    if (Config::kSheets > 1 && params_.summarises) {  // elsewhere the time saved is not worth the code
      if constexpr (Config::kSheets > 1)
        step(stage, [](auto& sheet, const auto&... at) { sheet.summarise(at...); });
    } else {
      step(stage, [](auto& sheet, const auto&... at) { sheet.advance(at...); });
    }
    const Span& span = stage.factors.span;
    if (span.tokens_left && span.checkpoint_slot == kNoSlot) return;
    for_each_sheet([&](auto& sheet, int index) { sheet.store(params_, span, index); });
  }

 private:
  template <class Visit>
  DEVICE void for_each_sheet(Visit visit) {
    UNROLL
    for (int i = 0; i < kCarried; ++i) {
      if (i == 0 || i < count_) visit(sheets_[i], first_ + i);
    }
  }

  template <class Step>
  DEVICE void step(const Stage<Config>& stage, Step take) {
    for_each_sheet([&](auto& sheet, int index) {
      const Stage<Config> own = index > first_ ? stage.unhoisted(count_) : stage;
      take(sheet, params_, own, values_of(index, own), /*awaits_values=*/index == first_);
    });
  }

  DEVICE ValueTile values_of(int index, Seat seat) const { return {stages_.values[index], seat, index}; }

  const Params& params_;
  Stages<Config>& stages_;
  int first_, count_;
  Sheet<Config, Products> sheets_[kCarried];
};

}  // namespace attngen::linear::chunks
