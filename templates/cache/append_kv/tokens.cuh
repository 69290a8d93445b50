// Which sequence a row of the inputs belongs to, and where its token goes.
#pragma once

#include "cache/append_kv/token.h"
#include "device/ptx/warp.cuh"
#include "device/ragged_search.cuh"

namespace attngen::append_kv {

// Whether all of a sequence's scales are good. The lanes share the heads.
DEVICE bool has_good_scales(const Problem& problem, int sequence) {
  const PerHead &keys = problem.transfers[kKeys].scale, &values = problem.transfers[kValues].scale;
  if (!keys.data && !values.data) return true;
  bool is_good = true;
  NO_UNROLL
  for (int head = ptx::lane(); head < problem.transfers[kKeys].heads; head += kWarpLanes) {
    const float k_scale = keys.at_or(sequence, head, 1.f), v_scale = values.at_or(sequence, head, 1.f);
    const bool blames_k = !is_positive_and_finite(k_scale);
    if (!blames_k && is_positive_and_finite(v_scale)) continue;
    is_good = false;
    problem.alarm.raise_real(blames_k ? Demand::k_scale : Demand::v_scale,
                             (blames_k ? keys : values).sequence_stride ? sequence : kEveryRequest,
                             blames_k ? k_scale : v_scale);
  }
  return __all_sync(ptx::kAllLanes, is_good);
}

// The whole warp calls this, and gets one answer. It reports all that is bad but the page or slot.
DEVICE Token find_token(const Problem& problem, int outer, int inner) {
  const int32_t* offsets = problem.cu_seqlens;
  const int total = problem.tokens.value;
  const int likely = offsets ? likely_owner(offsets, problem.batch, inner) : outer;
  const TokenValues values = TokenValues::of(problem, outer, inner);
  Sequence sequence = Sequence::of(problem, likely);
  if (offsets) {
    report_bad_offsets(offsets, problem.batch, total, inner, problem.alarm, Demand::cu_seqlens_q);
    if (sequence.rows.is_bad || !holds(sequence.rows, inner))
      sequence = Sequence::of(problem, owner_by_scan(offsets, problem.batch, total, inner));
  }
  Token token = token_of(problem, sequence, values, outer, inner);
  if (token.is_real && !token.is_skipped && !has_good_scales(problem, token.sequence)) token.is_bad = true;
  return token;
}

}  // namespace attngen::append_kv
