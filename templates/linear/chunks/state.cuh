// The strips of a state that one warpgroup carries through a piece.
#pragma once

#include "linear/chunks/strip.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class State {
 public:
  DEVICE State(const Params& params, const Work& work, Stages<Config>& stages)
      : problem_(params.problem),
        work_(work),
        stages_(stages),
        first_(params, work, 0),
        second_(params, work, 1) {}

  DEVICE void start_loading_values(const Span& span, Seat seat) {
    for_each_strip(
        [&](auto& strip, int index) { values_of(strip, index, seat).start_loading(problem_, span); });
  }

  // One chunk. The stage is not needed afterwards.
  DEVICE void advance(const Stage<Config>& stage) {
    for_each_strip([&](auto& strip, int index) {
      const Stage<Config> own = index ? stage.unhoisted(work_.head) : stage;
      strip.advance(own, values_of(strip, index, own));
    });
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

  DEVICE ValueTile values_of(const Strip<Config, Products>& strip, int index, Seat seat) const {
    return {stages_.values[index], seat, strip.first_row()};
  }

  const Problem& problem_;
  const Work& work_;
  Stages<Config>& stages_;
  Strip<Config, Products> first_, second_;
};

}  // namespace attngen::linear::chunks
