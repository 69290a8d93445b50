// Takes one round of a chunked prefill into its result. A block has some heads of one token.
//
// A row is in float32 only between two rounds of its own prefix. So a round reads and writes the rows of the
// sequences that it meets, and no others.
#pragma once

#include "attention/merge/part.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/ragged.h"
#include "mla/cache/sequence_range.cuh"

namespace attngen::mla_cache {

// Which rounds have keys for a token.
struct Turn {
  bool now, earlier, later;
};

// The whole warp calls this, and gets one answer.
DEVICE Turn turn_of(const AccumulateProblem& problem, int token) {
  const Lengths& lengths = problem.prefix_lens;
  SequenceRange range = SequenceRange::first(lengths);
  NO_UNROLL
  for (int first = 0; first < lengths.batch; first += kWarpLanes, range = range.next(lengths)) {
    RaggedRows rows{};
    if (range.meets(problem.start, problem.count))
      rows = RaggedRows::of(problem.cu_seqlens_q, range.sequence, lengths.batch, problem.tokens);
    const bool owns = uint32_t(token - rows.first) < uint32_t(rows.count);
    if (!__any_sync(ptx::kAllLanes, owns)) continue;
    return {true, bool(__any_sync(ptx::kAllLanes, owns && range.begin < problem.start)),
            bool(__any_sync(ptx::kAllLanes, owns && range.end - problem.start > problem.count))};
  }
  return {};
}

DEVICE float2& stats_at(const Rows& stats, int token, int head) {
  return *reinterpret_cast<float2*>(stats.at(0, token, head));
}

DEVICE void accumulate(const AccumulateProblem& problem) {
  using merge::Format, merge::Part;
  const int token = problem.blocks_per_token.quotient(blockIdx.x);
  const int lanes = 1 << problem.lane_bits, lane = threadIdx.x & (lanes - 1);
  const int first_head = problem.blocks_per_token.remainder(blockIdx.x) * problem.block_heads();
  const int end_head = lesser(first_head + problem.block_heads(), problem.heads);

  ptx::follow_previous_kernel();
  const Turn turn = turn_of(problem, token);
  if (!turn.now && !problem.out.data) return;
  const bool reads_wide = turn.earlier && problem.wide.data, writes_wide = turn.later && problem.wide.data;
  const Rows& source = reads_wide ? problem.wide : problem.running;
  const bool writes_out = problem.out.data && !writes_wide;
  const Rows& target = writes_out ? problem.out : writes_wide ? problem.wide : problem.running;
  const int outer = writes_out ? problem.out_tokens.quotient(token) : 0;
  char* const first_row = target.at(outer, token - outer * problem.out_tokens.value, 0);

  NO_UNROLL
  for (int pass = first_head; pass < end_head; pass += problem.pass_heads()) {
    const int head = pass + (threadIdx.x >> problem.lane_bits);
    Part joint;
    NO_UNROLL
    for (int chunk = lane; head < end_head && chunk < problem.chunks; chunk += lanes) {
      // All loads come before the first use, so that they are under way together.
      const float2 before = stats_at(problem.stats, token, head);
      const float2 added = turn.now ? stats_at(problem.part_stats, token, head) : float2{};
      const Chunk stored =
          turn.now ? reinterpret_cast<const Chunk*>(problem.part.at(0, token, head))[chunk] : Chunk{};
      const Channels kept =
          merge::load(reads_wide ? Format::fp32 : problem.format, source.at(0, token, head), chunk);

      Part earlier = Part::of(before.x, before.y), part = Part::of(added.x, added.y);
      earlier.out = earlier.is_empty() ? Channels{} : kept;
      part.out = merge::widen(problem.format, stored);
      joint = earlier.joined(part);
      merge::store(writes_wide ? Format::fp32 : problem.format, first_row + head * target.head_stride, chunk,
                   joint.out);
    }
    __syncwarp();  // the row's other lanes have read its stats
    if (turn.now && head < end_head && lane == 0)
      stats_at(problem.stats, token, head) = {isnan(joint.sum) ? NAN : joint.max, joint.sum};
  }
}

}  // namespace attngen::mla_cache
