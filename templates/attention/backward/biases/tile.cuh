// dS of one square.
#pragma once

#include "attention/backward/square.cuh"

namespace attngen::backward::biases {

using square::Fragment;

template <Dtype kOfKernel>
struct ConfigOf : square::Config {
  static constexpr Dtype kDtype = kOfKernel;
  static constexpr bool kNeedsDs = true;
  static constexpr Option kSoftcapping = Option::runtime, kAlibi = Option::runtime,
                          kDropout = Option::runtime, kBias = Option::runtime,
                          kDistanceBias = Option::runtime, kKeyRanges = Option::runtime,
                          kCustomMask = Option::runtime;
};

struct Storage {
  union {
    square::Slabs slabs[2];
    float ds[kSquare][kSquare + 1];
  };
  float of_warps[kSquareThreads / 32];
};

// The whole block calls this. `use` gets dS, unless no query sees any of the keys.
template <class Config, class Use>
DEVICE void with_ds(const Params& params, Storage& storage, const Item& item, int first_key, Use use) {
  const attention::Problem& problem = params.problem.forward;
  Step step = square::step_of(item, first_key);
  if (first_key + kSquare <= item.begin || !is_shown<Config>(problem, item, step)) return;
  Fragment products[2];
  square::multiply<Config::kDtype>(products, storage.slabs, params.problem, item, first_key);
  ScoreGradients<Config>({problem, item, square::first_row(), step})
      .apply(products[0], products[1], RowStatistics<kSquare>(params, item, square::first_row()), [] {});
  use(products[1]);
}

// Afterwards any thread may read all of it from `storage.ds`.
DEVICE void share(const Fragment& ds, Storage& storage) {
  __syncthreads();
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float* row = storage.ds[square::first_row() + fragment::row(ptx::lane(), half)];
    UNROLL
    for (int slot = 0; slot < kSquare / 4; ++slot)
      row[fragment::column(ptx::lane(), slot)] = ds[fragment::element(half, slot)];
  }
  __syncthreads();
}

}  // namespace attngen::backward::biases
