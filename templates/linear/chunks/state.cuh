// The sheets of a state that one warpgroup carries through a piece.
#pragma once

#include "linear/chunks/sheet.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class State {
 public:
  DEVICE State(const Params& params, const Work& work, Stages<Config>& stages)
      : params_(params), work_(work), stages_(stages), first_(params, work, 0), second_(params, work, 1) {}

  DEVICE void start_loading_values(const Span& span, Seat seat) {
    for_each_sheet(
        [&](auto& sheet, int index) { values_of(sheet, index, seat).start_loading(params_.problem, span); });
  }

  // One chunk. The stage is not needed afterwards.
  DEVICE void advance(const Stage<Config>& stage) {
    if constexpr (Config::kSheets > 1) {  // elsewhere the time saved is not worth the code
      if (params_.summarises)
        return step(stage, [](auto& sheet, const auto&... at) { sheet.summarise(at...); });
    }
    step(stage, [](auto& sheet, const auto&... at) { sheet.advance(at...); });
  }

  DEVICE void store_if_due(const Span& span) {
    for_each_sheet([&](auto& sheet, int) { sheet.store_if_due(span); });
  }

 private:
  template <class Visit>
  DEVICE void for_each_sheet(Visit visit) {
    visit(first_, 0);
    if (Config::kSheets > 1 && work_.sheets > 1) visit(second_, 1);
  }

  template <class Step>
  DEVICE void step(const Stage<Config>& stage, Step take) {
    for_each_sheet([&](auto& sheet, int index) {
      const Stage<Config> own = index ? stage.unhoisted(work_.head) : stage;
      take(sheet, own, values_of(sheet, index, own));
    });
  }

  DEVICE ValueTile values_of(const Sheet<Config, Products>& sheet, int index, Seat seat) const {
    return {stages_.values[index], seat, sheet.first_row()};
  }

  const Params& params_;
  const Work& work_;
  Stages<Config>& stages_;
  Sheet<Config, Products> first_, second_;
};

}  // namespace attngen::linear::chunks
