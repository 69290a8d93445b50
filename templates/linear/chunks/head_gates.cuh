// Prepares a chunk of Gated DeltaNet or Mamba-2. All channels share a decay, so it leaves the products.
#pragma once

#include "linear/chunks/inverse.cuh"
#include "linear/chunks/norms.cuh"

namespace attngen::linear::chunks {

template <class Config, class Products>
class HeadGatePreparer {
 public:
  // The tile that T is worked out in. That of P saves a barrier, if it is free.
  DEVICE static int scratch_of(const Stage<Config>& stage) {
    return uses_queries<Config>(stage.factors.span) ? stage.kT : stage.kP;
  }

  // What `finish_inverse` needs, from K Kᵀ. `announce_keys` is called once the warp's keys have their norms.
  template <class Announce>
  DEVICE static void start_inverse(const Params& params, const Stage<Config>& stage, int scratch,
                                   Announce announce_keys) {
    const HeadGateFactors& factors = stage.factors;
    const bool normalises = params.problem.normalises;
    if (!normalises) announce_keys();
    Tokens l;
    Products::tokens_by_keys(l, stage, stage.kK);
    Products::wait(l);
    Block own;
    pick_own_block(own, stage, l);
    if (normalises) {
      note_key_norms(stage, diagonal_of(stage, own));
      announce_keys();
      stage.sync();
    }
    PackedBlock earlier[kBands - 1];
    apply_factors<Dtype::fp16>(stage, own, earlier, l,
                               [&](int row) { return factors.beta[row] * factors.of_key[row]; });
    UNROLL
    for (int block = 0; block < kBands - 1; ++block) {
      if (block < stage.band()) store_packed(stage, scratch, block, earlier[block]);
    }
    invert_own_block(stage, scratch, own);
  }

  // P, from Q Kᵀ, and the tokens' factors. The keys have their norms by now.
  DEVICE static void score(const Params& params, const Stage<Config>& stage, bool needs_p) {
    if (!needs_p) return find_token_factors(stage);
    if (Config::kSubtracts && params.problem.normalises) {
      note_query_norms(stage, sums_of_squares(stage, stage.kQ), params.problem.scale);
      __syncwarp();
    }
    Tokens p;
    Products::tokens_by_keys(p, stage, stage.kQ);
    Products::wait(p);
    find_token_factors(stage);
    Block own;
    PackedBlock earlier[kBands - 1];
    pick_own_block(own, stage, p);
    apply_factors<Config::kDtype>(stage, own, earlier, p,
                                  [&](int row) { return stage.factors.of_query[row]; });
    store_block<Config::kDtype>(stage, stage.kP, stage.band(), own);
    UNROLL
    for (int block = 0; block < kBands - 1; ++block) {
      const bool is_earlier = block < stage.band();
      UNROLL
      for (uint32_t& pair : earlier[block]) pair = is_earlier ? pair : 0;
      store_packed(stage, stage.kP, is_earlier ? block : block + 1, earlier[block]);
    }
  }

 private:
  // Of the warp's band. Both halves of the warp do the same, which saves a branch.
  DEVICE static void find_token_factors(const Stage<Config>& stage) {
    HeadGateFactors& factors = stage.factors;
    const int token = stage.band() * kBandRows + stage.lane() % kBandRows;
    const float own = factors.log_decays[token], last = factors.log_decays[kChunkTokens - 1];
    const float of_key = factors.of_key[token], of_query = factors.of_query[token];
    factors.of_recall[token] = of_key * ptx::exp2(own);
    factors.of_answer[token] = of_query * ptx::exp2(own);
    factors.of_update[token] = of_key * ptx::exp2(last - own);
    const float decay = decay_of(last);
    if (token == 0) factors.decay = decay;
  }

  // The band's `own` block takes an exponential for each pair, and zeros above the diagonal, where that may
  // overflow. In the `earlier` ones a pair's decay is cut at the band's first token, into two factors of at
  // most 1. Those that are not earlier than the band get no meaning.
  template <Dtype kDtype, class OfRow>
  DEVICE static void apply_factors(const Stage<Config>& stage, Block& own, PackedBlock (&earlier)[kBands - 1],
                                   const Tokens& products, OfRow of_row) {
    const HeadGateFactors& factors = stage.factors;
    const int lane = stage.lane(), first = stage.band() * kBandRows;
    const float of_rows[] = {of_row(stage.row(0)), of_row(stage.row(1))};
    const float sums[] = {factors.log_decays[stage.row(0)], factors.log_decays[stage.row(1)]};
    const int reach = fragment::row(lane, 0) - fragment::column(lane, 0);
    UNROLL
    for (int i = 0; i < 8; ++i) {
      const int half = i / 2 % 2, eight = i / 4;
      const float2 others = stage.pair_of(factors.log_decays + first, eight),
                   keys = stage.pair_of(factors.of_key + first, eight);
      const float factor = (i % 2 ? keys.y : keys.x) * ptx::exp2(sums[half] - (i % 2 ? others.y : others.x));
      const bool is_seen = half == eight ? i % 2 <= reach : half > eight;
      own[i] = is_seen ? own[i] * (factor * of_rows[half]) : 0;
    }

    const float cut = factors.log_decays[first];
    const float from_cut[] = {of_rows[0] * ptx::exp2(sums[0] - cut), of_rows[1] * ptx::exp2(sums[1] - cut)};
    const float2 others = reinterpret_cast<const float2*>(factors.log_decays)[lane],
                 keys = reinterpret_cast<const float2*>(factors.of_key)[lane];
    const float2 to_cut = {keys.x * ptx::exp2(cut - others.x), keys.y * ptx::exp2(cut - others.y)};
    UNROLL
    for (int eight = 0; eight < 2 * (kBands - 1); ++eight) {
      const float low = __shfl_sync(ptx::kAllLanes, to_cut.x, 4 * eight + lane % 4),
                  high = __shfl_sync(ptx::kAllLanes, to_cut.y, 4 * eight + lane % 4);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const float* const pair = products + 4 * eight + 2 * half;
        earlier[eight / 2][eight % 2 * 2 + half] =
            ptx::pack<kDtype>(pair[0] * from_cut[half] * low, pair[1] * from_cut[half] * high);
      }
    }
  }

  DEVICE static void pick_own_block(Block& own, Seat seat, const Tokens& l) {
    UNROLL
    for (int i = 0; i < 8; ++i)
      own[i] = seat.band() == 0   ? l[i]
               : seat.band() == 1 ? l[8 + i]
               : seat.band() == 2 ? l[16 + i]
                                  : l[24 + i];
  }
};

}  // namespace attngen::linear::chunks
