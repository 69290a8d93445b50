// The sheets of a state that one warpgroup carries through a piece: kCarried, from the span's `first` on.
#pragma once

#include "linear/chunks/sheet.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products, class Values, int kCarried>
class State {
 public:
  // With the piece's first chunk, whose span has the `first` sheet. Nothing else of it need be there yet.
  DEVICE State(const Params& params, const Stage<Config>& stage, int first)
      : params_(params),
        first_(first),
        count_(ptx::uniform(stage.factors.span.sheets) - first),
        answers_(ptx::uniform(stage.factors.span.answers())) {
    const Span& span = stage.factors.span;
    for_each_sheet([&](auto&, int index) { Values(stage, index).start_loading(params.problem, span); });
    UNROLL
    for (int i = 0; i < kCarried; ++i) sheets_[i].start(params, span, first + i);
  }

  // To the piece's end. `await()` gives the next chunk's stage, which is not needed after `release()`.
  template <class Await, class Release>
  DEVICE void run(Await await, Release release) {
    // All that is rare lies outside this loop, since every jump waits for its instructions.
    const auto until_a_pause = [&](auto take) {
      NO_UNROLL
      for (;; release()) {
        const Stage<Config> stage = await();
        const Span& span = stage.factors.span;
        const bool pauses =
            ptx::uniform(!span.tokens_left | (span.checkpoint_slot != kNoSlot) | (span.end == span.answered));
        step(stage, take);
        if (pauses) return stage;
      }
    };
    NO_UNROLL
    for (bool has_more = true; has_more; release()) {
      const Stage<Config> stage =
          Config::kSheets == 1 || answers_
              ? until_a_pause([](auto& sheet, const auto&... at) { sheet.advance(at...); })
              : until_a_pause([](auto& sheet, const auto&... at) {
                  if constexpr (Config::kSheets > 1) sheet.summarise(at...);
                });
      const Span& span = stage.factors.span;
      has_more = ptx::uniform(span.tokens_left), answers_ = ptx::uniform(span.end >= span.answered);
      for_each_sheet([&](auto& sheet, int index) {
        Values(stage, index).finish_results(params_.problem, span);
        sheet.store(params_, span, index);
      });
    }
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
      const Stage<Config> own = index > first_ ? stage.unhoisted(stage.factors.span.row) : stage;
      take(sheet, params_, own, Values(own, index), /*awaits_values=*/index == first_);
    });
  }

  const Params& params_;
  int first_, count_;
  bool answers_;  // the next chunk
  Sheet<Config, Products, Values> sheets_[kCarried];
};

}  // namespace attngen::linear::chunks
