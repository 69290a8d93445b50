// The shared and tensor memory of the Blackwell prefill kernel, and its barriers. Each warp arrives once, and
// the issuer as its products end.
//
//   Pipeline        Full when                                            Empty when
//   scores          the issuer's S is done                               the softmax warps have loaded it
//   weights         the softmax has stored P, the correction rescaled O  the issuer's P V is done
//   notes_pipeline  the softmax warps have written their notes           the correction warps have used them
//
// The producer's are as in hopper/storage.cuh, with the issuer as the one reader. Softmax and correction
// warps release Q too, as they start its tile, which says that they are done with the last one's slot.
#pragma once

#include "attention/prefill/hopper/storage.cuh"
#include "device/tcgen05_products.cuh"

namespace attngen::prefill::blackwell {

namespace tcgen05 = ptx::tcgen05;

constexpr int kSoftmaxWarps = 8, kCorrectionWarps = 4;

// A pipeline whose buffers are in tensor memory, with the fences that this takes.
class TensorPipeline : public ptx::Pipeline<2> {
 public:
  DEVICE void await_full(uint32_t use) { tcgen05::await(full(use), phase(use)); }
  DEVICE void await_empty(uint32_t use) { tcgen05::await(empty(use), phase(use) ^ 1); }
};

// One arrival for all that the warp has done so far.
DEVICE void arrive_as_warp(ptx::Mbarrier& barrier) {
  tcgen05::fence_before_sync();
  barrier.arrive_as_warp();
}

// What the softmax tells the correction about a row: after each step a factor for the output, and after the
// last one its total too.
struct Note {
  float factor;
  RowTotal total;
};

template <class Config>
struct Storage {
  static_assert(Config::kRows == tcgen05::kRows);
  static constexpr int kColumns = 512, kWeightColumns = Config::kKeys / (Config::kIs8Bit ? 4 : 2);
  static_assert(2 * (Config::kKeys + kWeightColumns) + Config::kDimV <= kColumns);

  hopper::Storage<Config> loads;  // Q, K, V and the tiles come from Hopper's producer

  TensorPipeline scores, weights;
  ptx::Pipeline<2> notes_pipeline;
  Note notes[2][Config::kRows];
  uint32_t tensor_memory;

  // Two steps' scores and weights are kept, so that the next scores are computed during the softmax.
  DEVICE tcgen05::Place scores_at(uint32_t use, int row = 0) const {
    return at(row, use % 2 * Config::kKeys);
  }
  DEVICE tcgen05::Place weights_at(uint32_t use, int row = 0) const {
    return at(row, 2 * Config::kKeys + use % 2 * kWeightColumns);
  }
  DEVICE tcgen05::Place output_at(int row = 0) const { return at(row, 2 * (Config::kKeys + kWeightColumns)); }

  DEVICE void init() {
    loads.init(1 + kSoftmaxWarps + kCorrectionWarps, 1);
    scores.init(1, kSoftmaxWarps);
    weights.init(kSoftmaxWarps + kCorrectionWarps, 1);
    notes_pipeline.init(kSoftmaxWarps, kCorrectionWarps);
    ptx::fence_barrier_init();
  }

 private:
  DEVICE tcgen05::Place at(int row, int column) const { return {tensor_memory, row, column}; }
};

}  // namespace attngen::prefill::blackwell
