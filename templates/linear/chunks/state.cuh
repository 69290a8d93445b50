// The strips of a state that one warpgroup carries through a piece.
#pragma once

#include "linear/chunks/strip.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class State {
 public:
  DEVICE State(const Params& params, const Work& work, Stages<Config>& stages)
      : params_(params), work_(work), stages_(stages), first_(params, work, 0), second_(params, work, 1) {}

  DEVICE void start_loading_values(const Span& span, Seat seat) {
    for_each_strip(
        [&](auto& strip, int index) { values_of(strip, index, seat).start_loading(params_.problem, span); });
  }

  // One chunk. The stage is not needed afterwards.
  DEVICE void advance(const Stage<Config>& stage) {
    if constexpr (Config::kStrips > 1) {  // elsewhere the time saved is not worth the code
      if (params_.summarises)
        return step(stage, [](auto& strip, const auto&... at) { strip.summarise(at...); });
    }
    step(stage, [](auto& strip, const auto&... at) { strip.advance(at...); });
  }

  DEVICE void store_if_due(const Span& span) {
    for_each_strip([&](auto& strip, int) { strip.store_if_due(span); });
  }

 private:
  template <class Visit>
  DEVICE void for_each_strip(Visit visit) {
    visit(first_, 0);
    if (Config::kStrips > 1 && work_.strips > 1) visit(second_, 1);
  }

  template <class Step>
  DEVICE void step(const Stage<Config>& stage, Step take) {
    for_each_strip([&](auto& strip, int index) {
      const Stage<Config> own = index ? stage.unhoisted(work_.head) : stage;
      take(strip, own, values_of(strip, index, own));
    });
  }

  DEVICE ValueTile values_of(const Strip<Config, Products>& strip, int index, Seat seat) const {
    return {stages_.values[index], seat, strip.first_row()};
  }

  const Params& params_;
  const Work& work_;
  Stages<Config>& stages_;
  Strip<Config, Products> first_, second_;
};

}  // namespace attngen::linear::chunks
