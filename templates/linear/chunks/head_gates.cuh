// Prepares a chunk of Gated DeltaNet or Mamba-2. All channels share a decay, so it leaves the products.
#pragma once

#include "linear/chunks/inverse.cuh"
#include "linear/chunks/norms.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class HeadGatePreparer {
 public:
  DEVICE static void prepare(const Problem& problem, const Stage<Config>& stage) {
    if constexpr (Config::kSubtracts) find_norms(problem, stage);
    Products::publish_tiles();
    stage.sync();

    // Q Kᵀ and K Kᵀ
    float p[kChunkTokens / 2], l[kChunkTokens / 2];
    Products::tokens_by_keys(p, stage, stage.kQ);
    if constexpr (Config::kSubtracts) Products::tokens_by_keys(l, stage, stage.kK);
    find_token_factors(stage);
    Products::wait(p);
    if constexpr (Config::kSubtracts) Products::wait(l);
    UNROLL
    for (int block = 0; block < kBands; ++block) {
      if (block <= stage.band()) {
        apply_factors(stage, block, p + 8 * block, l + 8 * block);
        store_block<Config::kDtype>(stage, stage.kP, block, p + 8 * block);
      } else {
        store_packed(stage, stage.kP, block, {});
      }
    }
    if constexpr (Config::kSubtracts) invert(stage, l);
  }

 private:
  DEVICE static void find_token_factors(const Stage<Config>& stage) {
    HeadGateFactors& factors = stage.factors;
    const int token = stage.thread;
    if (token >= kChunkTokens) return;
    const float own = factors.log_decays[token], last = factors.log_decays[kChunkTokens - 1];
    factors.of_recall[token] = factors.of_key[token] * ptx::exp2(own);
    factors.of_answer[token] = factors.of_query[token] * ptx::exp2(own);
    factors.of_update[token] = factors.of_key[token] * ptx::exp2(last - own);
    if (token == 0) factors.decay = decay_of(last);
  }

  // Above the diagonal the exponential may overflow, so a selection drops it.
  DEVICE static void apply_factors(const Stage<Config>& stage, int block, float* p, float* l) {
    const HeadGateFactors& factors = stage.factors;
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const int row = stage.row(i / 2 % 2), eight = 2 * block + i / 4;
      const float2 sums = stage.pair_of(factors.log_decays, eight),
                   keys = stage.pair_of(factors.of_key, eight);
      const float factor =
          (i % 2 ? keys.y : keys.x) * ptx::exp2(factors.log_decays[row] - (i % 2 ? sums.y : sums.x));
      const float seen = fragment::column(stage.lane(), 2 * eight + i % 2) <= row ? factor : 0;
      p[i] *= seen * factors.of_query[row];
      if constexpr (Config::kSubtracts) l[i] *= seen * (factors.beta[row] * factors.of_key[row]);
    }
  }

  DEVICE static void invert(const Stage<Config>& stage, const float* l) {
    Block own;
    UNROLL
    for (int i = 0; i < 8; ++i)
      own[i] = stage.band() == 0   ? l[i]
               : stage.band() == 1 ? l[8 + i]
               : stage.band() == 2 ? l[16 + i]
                                   : l[24 + i];
    invert_own_block(stage, own);
    UNROLL
    for (int block = 0; block < kBands - 1; ++block) {
      if (block < stage.band()) store_block<Dtype::fp16>(stage, stage.kT, block, l + 8 * block);
    }
    stage.sync();
    finish_inverse(stage);
  }
};

}  // namespace attngen::linear::chunks
