// Tiles of V that come by TMA, and that leave as results by TMA. The sheets' warpgroups then touch global
// memory only for a short chunk, whose neighbours' rows must stay as they are.
#pragma once

#include "device/ptx/tma_store.cuh"
#include "linear/chunks/values.cuh"

namespace attngen::linear::chunks::hopper {

// As the sheet's warpgroup sees it.
class FedValueTile : public ValueTile {
 public:
  template <class Config>
  DEVICE FedValueTile(const Stage<Config>& stage, int sheet)
      : ValueTile(stage, sheet), is_short_(stage.factors.span.count < kChunkTokens) {}

  DEVICE void start_loading(const Problem&, const Span&) const {}
  DEVICE void start_loading_next(const Problem&, const Span&) const {}

  DEVICE void make_ready(const Span& span) const {
    if (!is_short_) return;
    clear_from(span.count);
    ptx::fence_async_proxy();
  }

  template <Dtype kDtype>
  DEVICE void store_results(const Problem&, const Span&, const float* results) const {
    write<kDtype>(results);
    ptx::fence_async_proxy();
  }

  DEVICE void finish_results(const Problem& problem, const Span& span) const {
    if (is_short_ && span.answers()) copy_out(problem, span);
  }

 private:
  bool is_short_;
};

template <class Config, class Visit>
DEVICE void for_each_value_tile(const Params& params, const Stage<Config>& stage, const Span& span,
                                Visit visit) {
  UNROLL
  for (int sheet = 0; sheet < Config::kSheets; ++sheet) {
    const int at[] = {span.first_row + sheet * kSheetRows, span.head, span.row, outer_of(params, span)};
    if (sheet == 0 || sheet < span.sheets)
      visit(ptx::shared_address(stage.values) + sheet * Square::kBytes, at);
  }
}

// One and the same thread calls these two. This one follows the stage's release.
template <class Config>
DEVICE void start_storing_results(const Params& params, const Stage<Config>& stage) {
  const Span span = stage.factors.span;
  if (!span.answers() || span.count < kChunkTokens) return;
  for_each_value_tile(params, stage, span,
                      [&](uint32_t tile, const int (&at)[4]) { ptx::tma_store(params.out, at, tile); });
  ptx::commit_stores();
}

// One arrival at `landed`. The rows of M lie past V's channels, and so get zeros.
template <class Config>
DEVICE void start_loading_values(const Params& params, const Stage<Config>& stage, ptx::Mbarrier& landed) {
  const Span span = stage.factors.span;
  if (!span.count) return;
  ptx::wait_for_store_sources();
  landed.arrive_expecting(span.sheets * Square::kBytes);
  for_each_value_tile(params, stage, span, [&](uint32_t tile, const int (&at)[4]) {
    ptx::tma_load(tile, params.v, at, landed, ptx::Eviction::normal);
  });
}

}  // namespace attngen::linear::chunks::hopper
