// A correction warp rescales 32 rows of the output between the products with V, and writes them at the end.
#pragma once

#include "attention/prefill/blackwell/storage.cuh"

namespace attngen::prefill::blackwell {

template <class Config>
class CorrectionWarp {
 public:
  DEVICE CorrectionWarp(const Problem& problem, Storage<Config>& storage, int first_row)
      : problem_(problem), storage_(storage), first_row_(first_row) {}

  DEVICE void attend(const Tile& tile, uint32_t q_use) {
    arrive_as_warp(storage_.loads.q_pipeline.empty(q_use));
    const int steps = ptx::uniform(tile.keys.steps);
    NO_UNROLL
    for (int step = 0; step < steps; ++step, ++use_) {
      // A tile's first product overwrites the output.
      for_each_band([&](int row, const Band& band) {
        if (step > 0) rescale(row, band);
      });
      tcgen05::wait_for_stores();
      arrive_as_warp(storage_.weights.full(use_));
    }
    for_each_band([&](int row, const Band& band) { write(tile, row, band); });
  }

 private:
  // The notes on 16 rows, which stand in for their softmax.
  struct Band {
    const Note* notes;

    DEVICE const Note& of(int half) const { return notes[fragment::row(ptx::lane(), half)]; }
    DEVICE RowTotal total(int half, float, bool, float& factor) const {
      factor = of(half).factor;
      return of(half).total;
    }
  };

  // Takes the next notes, once the product with V before this step's is complete.
  template <class Action>
  DEVICE void for_each_band(Action action) {
    auto& pipeline = storage_.notes_pipeline;
    pipeline.wait_full(note_use_);
    storage_.weights.await_empty(use_ + 1);
    NO_UNROLL
    for (int row = first_row_; row < first_row_ + 32; row += 16)
      action(row, Band{&storage_.notes[pipeline.stage(note_use_)][row]});
    arrive_as_warp(pipeline.empty(note_use_++));
  }

  DEVICE void rescale(int row, const Band& band) const {
    const float factors[] = {band.of(0).factor, band.of(1).factor};
    if (!__any_sync(ptx::kAllLanes, factors[0] != 1 || factors[1] != 1)) return;
    float output[Config::kDimV / 2];
    tcgen05::load(output, storage_.output_at(row));
    tcgen05::wait_for_load(output);
    UNROLL
    for (int i = 0; i < Config::kDimV / 2; ++i) output[i] *= factors[i / 2 % 2];
    tcgen05::store(storage_.output_at(row), output);
  }

  DEVICE void write(const Tile& tile, int row, const Band& band) const {
    float output[Config::kDimV / 2];
    tcgen05::load(output, storage_.output_at(row));
    tcgen05::wait_for_load(output);
    UNROLL
    for (int half = 0; half < 2; ++half)
      RowWriter<Config>(problem_, tile, row, half, band, 1.f).write(output, ShuffleTranspose{});
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  int first_row_;
  uint32_t use_ = 0, note_use_ = 0;
};

}  // namespace attngen::prefill::blackwell
