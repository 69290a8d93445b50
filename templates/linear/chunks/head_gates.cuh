// Prepares a chunk of Gated DeltaNet or Mamba-2. All channels share a decay, so it leaves the products.
#pragma once

#include "linear/chunks/inverse.cuh"
#include "linear/chunks/norms.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class HeadGatePreparer {
 public:
  // There are registers for one product at a time.
  DEVICE static void prepare(const Params& params, const Stage<Config>& stage) {
    if constexpr (Config::kSubtracts) find_norms(params.problem, stage);
    Products::publish_tiles();
    stage.sync();

    Tokens p;
    if constexpr (Config::kSubtracts) {
      // L from K Kᵀ
      Tokens l;
      Products::tokens_by_keys(l, stage, stage.kK);
      find_token_factors(stage);
      Products::wait(l);
      const HeadGateFactors& factors = stage.factors;
      apply_factors</*kMasks=*/false>(stage, l,
                                      [&](int row) { return factors.beta[row] * factors.of_key[row]; });
      start_inverse(stage, l);
      Products::tokens_by_keys(p, stage, stage.kQ);
    } else {
      Products::tokens_by_keys(p, stage, stage.kQ);
      find_token_factors(stage);
    }

    // P from Q Kᵀ
    Products::wait(p);
    if (!Config::kSubtracts || Config::kSheets == 1 || !params.summarises) {
      apply_factors</*kMasks=*/true>(stage, p, [&](int row) { return stage.factors.of_query[row]; });
      UNROLL
      for (int block = 0; block < kBands; ++block)
        store_block<Config::kDtype>(stage, stage.kP, block, p + 8 * block);
    }
    if constexpr (Config::kSubtracts) stage.sync(), finish_inverse(stage);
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

  // Above the diagonal the exponential may overflow, so a selection drops it. L is not read there.
  template <bool kMasks, class OfRow>
  DEVICE static void apply_factors(const Stage<Config>& stage, Tokens& products, OfRow of_row) {
    const HeadGateFactors& factors = stage.factors;
    const float own[] = {of_row(stage.row(0)), of_row(stage.row(1))};
    const float own_sums[] = {factors.log_decays[stage.row(0)], factors.log_decays[stage.row(1)]};
    const int reach = stage.row(0) - fragment::column(stage.lane(), 0);
    UNROLL
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      const int half = i / 2 % 2, eight = i / 4;
      const float2 sums = stage.pair_of(factors.log_decays, eight),
                   keys = stage.pair_of(factors.of_key, eight);
      const float factor = (i % 2 ? keys.y : keys.x) * ptx::exp2(own_sums[half] - (i % 2 ? sums.y : sums.x));
      const bool is_seen = !kMasks || 8 * (eight - half) + i % 2 <= reach;
      products[i] = is_seen ? products[i] * (factor * own[half]) : 0;
    }
  }

  DEVICE static void start_inverse(const Stage<Config>& stage, const Tokens& l) {
    Block own;
    UNROLL
    for (int i = 0; i < 8; ++i)
      own[i] = stage.band() == 0   ? l[i]
               : stage.band() == 1 ? l[8 + i]
               : stage.band() == 2 ? l[16 + i]
                                   : l[24 + i];
    PackedBlock earlier[kBands - 1];
    UNROLL
    for (int block = 0; block < kBands - 1; ++block) pack_block<Dtype::fp16>(earlier[block], l + 8 * block);
    invert_own_block(stage, own);
    UNROLL
    for (int block = 0; block < kBands - 1; ++block) {
      if (block < stage.band()) store_packed(stage, stage.kT, block, earlier[block]);
    }
  }
};

}  // namespace attngen::linear::chunks
