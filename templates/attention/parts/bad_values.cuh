// Reports the bad values that spoil a tile, other than its pages, which gather.cuh checks as it finds them.
#pragma once

#include "attention/parts/custom_mask.h"
#include "device/ptx/warp.cuh"

namespace attngen::attention {

// One whole warp calls this. Tiles only see that something is bad, which takes fewer registers.
DEVICE void report_lengths_and_scales(const Problem& problem, int request) {
  Flaw flaw;
  const Sequence sequence = sequence_at(problem, request, flaw);
  if (flaw.exists() && ptx::lane() == 0) problem.alarm.raise(flaw.demand, request, flaw.value);
  const int heads = sequence.kv_len > 0 ? problem.kv_heads : 0;
  // The output's scale, those of K, and those of V.
  NO_UNROLL
  for (int i = ptx::lane() - 1; i < 2 * heads; i += 32) {
    const PerHead scales = i < 0 ? PerHead{problem.out_scale} : i < heads ? problem.k_scale : problem.v_scale;
    const float scale = scales.at_or(request, i < heads ? i : i - heads, 1.f);
    if (is_positive_and_finite(scale)) continue;
    problem.alarm.raise_real(i < 0       ? Demand::out_scale
                             : i < heads ? Demand::k_scale
                                         : Demand::v_scale,
                             scales.sequence_stride ? request : kEveryRequest, scale);
  }
}

// The softmax takes an 8-bit query's scales to be positive. A NaN in Sage's shows one in the query, and is no
// bad value. One whole warp calls this.
template <class Config>
DEVICE void check_query_scales(const Problem& problem, Tile& tile) {
  if (!Config::kIs8Bit || tile.sequence.kv_len == 0) return;
  const int request = tile.sequence.index;
  const bool by_token = Config::kSage != Option::off && problem.q_token_scales.data;
  const int rows = by_token ? Config::kRows : problem.q_scale.data ? tile.packed_heads.value : 0;
  NO_UNROLL
  for (int row = ptx::lane(); row < lesser(rows, Config::kRows); row += 32) {
    const Query query = tile.query(row);
    const float scale = problem.q_scale.at_or(request, problem.heads_per_q_scale.quotient(query.head), 1.f);
    const bool is_bad = !is_positive_and_finite(scale);
    const float finer =
        by_token && tile.is_real(query)
            ? problem.q_token_scales.at(request, query.head, tile.sequence.q_first + query.token)
            : 1.f;
    if (!is_bad && !(finer <= 0)) continue;
    problem.alarm.raise_real(is_bad ? Demand::q_scale : Demand::sage_q,
                             is_bad && !problem.q_scale.sequence_stride ? kEveryRequest : request,
                             is_bad ? scale : finer);
    tile.spoil();
  }
}

DEVICE void check_mask_blocks(const Problem& problem, Tile& tile, const MaskSummary& summary) {
  if (summary.largest <= Block::by_bits) return;
  problem.alarm.raise(Demand::mask_block,
                      problem.mask.blocks.sequence_stride ? tile.sequence.index : kEveryRequest,
                      int(summary.largest));
  tile.spoil();
}

}  // namespace attngen::attention
