// The last launch. Its blocks sum the sinks' gradients, then the parts of dK and dV, and then round dQ. All
// of them serve sinks for each token, and give bad requests their NaN.
//
// It starts where the blocks before it have run out of items, and by then most of dQ is whole. So a block
// waits for that launch only if it needs what is not.
#pragma once

#include "attention/backward/prepare.cuh"
#include "attention/backward/results.cuh"
#include "device/ptx/bulk.cuh"

namespace attngen::backward {

// dsink = Σ weight of the sink × (dLSE - Σ dO ⊙ O). A row without keys has only the first term.
DEVICE void sum_sink(const Problem& problem, const Schedule& schedule, int head) {
  const attention::Problem& forward = problem.forward;
  float sum = 0;
  const int slots = schedule.slots[forward.batch];
  for (int slot = threadIdx.x / kHelperWarps; slot < slots; slot += kHelperThreads / kHelperWarps)
    sum -=
        schedule
            .sink_terms[(int64_t{slot} * forward.heads + head) * kHelperWarps + threadIdx.x % kHelperWarps];
  const uint32_t tokens = forward.q_tokens;
  const uint32_t rows = problem.grad_lse.data ? (forward.cu_seqlens_q ? 1 : forward.batch) * tokens : 0;
  NO_UNROLL
  for (uint32_t row = threadIdx.x; row < rows; row += kHelperThreads) {
    const int outer = row / tokens, token = row % tokens;
    const float weight = sink_weight(forward.sinks.at(0, head), float_at(forward.lse, outer, token, head));
    if (weight != 0) sum = fmaf(weight, float_at(problem.grad_lse, outer, token, head), sum);
  }
  __shared__ float of_warps[kHelperWarps];
  sum = sum_over_block(sum, of_warps);
  if (threadIdx.x == 0) problem.grad_sinks[head] = sum;
}

// A sink for each token has one such term. The whole grid calls this.
template <class Config>
DEVICE void write_token_sinks(const Problem& problem) {
  constexpr int kRowThreads = 8, kWarpRows = 32 / kRowThreads;
  const attention::Problem& forward = problem.forward;
  const int64_t rows = int64_t{forward.cu_seqlens_q ? 1 : forward.batch} * forward.q_tokens * forward.heads;
  NO_UNROLL
  for (int64_t first = thread_in_grid() / 32 * kWarpRows; first < rows;
       first += threads_in_grid() / kRowThreads) {
    const uint32_t row = first + ptx::lane() / kRowThreads, flat_token = row / forward.heads;
    const int outer = flat_token / forward.q_tokens, token = flat_token % forward.q_tokens,
              head = row % forward.heads;
    const auto number = [&](const Rows& rows) { return float_at(rows, outer, token, head); };
    const bool exists = row < rows, is_in_use = exists && number(forward.lse) != ATTNGEN_MINUS_INFINITY;
    const float weight = is_in_use ? sink_weight(number(forward.token_sinks), number(forward.lse)) : 0.f;
    const float product = ptx::reduce_lanes<kRowThreads>(
        product_of_rows<Config, kRowThreads>(forward.out.at(outer, token, head),
                                             problem.grad_out.at(outer, token, head),
                                             weight != 0 ? forward.head_dim.v : 0),
        [](float a, float b) { return a + b; });
    if (!exists || ptx::lane() % kRowThreads != 0) continue;
    const float grad_lse = weight != 0 && problem.grad_lse.data ? number(problem.grad_lse) : 0.f;
    *reinterpret_cast<float*>(problem.grad_token_sinks.at(outer, token, head)) =
        weight * (grad_lse - product);
  }
}

template <class Config>
DEVICE void sum_partials(const Problem& problem, const Schedule& schedule, int tile, int kv_head) {
  constexpr int kChannels = Config::kDimQk + Config::kDimV, kQuads = kChannels / 4;
  const attention::Problem& forward = problem.forward;
  if (tile >= schedule.keys.offsets[forward.batch]) return;
  ptx::wait_for_previous_kernel();
  const int index = likely_owner(schedule.keys.offsets, forward.batch, tile);
  const Request request = schedule.requests[index];
  const int first = request.first_key + (tile - schedule.keys.offsets[index]) * Config::kHeld;
  const int quads = lesser(request.sequence.kv_len - first, Config::kHeld) * kQuads;
  const auto* partials =
      reinterpret_cast<const float4*>(schedule.partials) +
      (int64_t{tile} * forward.kv_heads + kv_head) * schedule.splits * Config::kHeld * kQuads;
#pragma unroll 2
  for (int quad = threadIdx.x; quad < quads; quad += kHelperThreads) {
    float4 sum{};
    for (int split = 0; split < schedule.splits; ++split) {
      const float4 x = __ldcs(partials + int64_t{split} * Config::kHeld * kQuads + quad);
      sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
    }
    const bool of_keys = quad % kQuads * 4 < Config::kDimQk;
    const int channel = quad % kQuads * 4 - (of_keys ? 0 : Config::kDimQk);
    if (channel >= (of_keys ? forward.head_dim.qk : forward.head_dim.v)) continue;
    char* row = (of_keys ? problem.grad_k : problem.grad_v)
                    .at(index, request.sequence.kv_first + first + quad / kQuads, kv_head);
    *reinterpret_cast<uint2*>(row + 2 * channel) = {ptx::pack<Config::kDtype>(sum.x, sum.y),
                                                    ptx::pack<Config::kDtype>(sum.z, sum.w)};
  }
}

// Returns whether any tile of keys has added to them. The whole warp calls this.
DEVICE bool await_sums(const int32_t* turns) {
  const int32_t* turn = turns + ptx::lane() % kSumParts;
  const bool are_whole = __all_sync(ptx::kAllLanes, ptx::load_acquiring(turn) == kNoMoreTurns);
  __syncwarp();
  if (are_whole) return true;
  ptx::wait_for_previous_kernel();
  return ptx::load_acquiring(turn) != 0;
}

// The sums are those of dQᵀ: a consumer's thread has left two channels of two queries, for every 8 queries.
// Here a thread takes those of 8 lanes, which make 16 channels.
template <class Config>
DEVICE void round_queries(const Problem& problem, const Schedule& schedule, uint32_t index) {
  constexpr int kGroups = Config::kPartRows / 8;
  const attention::Problem& forward = problem.forward;
  if (index >= uint32_t(schedule.most_slots * forward.heads)) return;
  // In the order of the sections, in which the sums become whole.
  const int first_head = index / (schedule.most_slots * schedule.section_heads) * schedule.section_heads;
  const uint32_t in_section = index - first_head * schedule.most_slots,
                 heads = lesser(schedule.section_heads, forward.heads - first_head);
  const int slot = in_section / heads, head = first_head + in_section % heads;
  if (slot >= schedule.slots[forward.batch]) return;
  const int64_t place = int64_t{slot} * forward.heads + head;
  const bool was_visited = await_sums(schedule.turns + place * kSumParts);
  const int request = likely_owner(schedule.slots, forward.batch, slot);
  const Sequence sequence = schedule.requests[request].sequence;
  const int first = (slot - schedule.slots[request]) * Config::kWidth;
  const auto* sums =
      reinterpret_cast<const float4*>(schedule.query_sums + place * kSumParts * Config::kPartFloats);
  for (int i = threadIdx.x; i < kSumParts * kGroups * 16; i += kHelperThreads) {
    const int pair = i % 4, warp = i / 4 % 4, group = i / 16 % kGroups, part = i / 16 / kGroups;
    float4 x[8];
    UNROLL
    for (int lane = 0; lane < 8; ++lane)
      x[lane] = was_visited ? __ldcs(sums + i / 16 * 128 + 32 * warp + 4 * lane + pair) : float4{};
    const bool parts_are_channels = Config::kPartRows == Config::kWidth;
    const int token = first + (parts_are_channels ? 0 : part * Config::kPartRows) + 8 * group + 2 * pair;
    const int channel = (parts_are_channels ? part * kSlabChannels : 0) + 16 * warp;
    const auto write = [&](int later_token, int later_channel, float float4::* member) {
      if (token + later_token >= sequence.q_len || channel + later_channel >= forward.head_dim.qk) return;
      const auto word = [&](int lane) {
        return ptx::pack<Config::kDtype>(x[lane].*member * forward.scale,
                                         x[lane + 1].*member * forward.scale);
      };
      char* row = problem.grad_q.at(request, sequence.q_first + token + later_token, head);
      *reinterpret_cast<uint4*>(row + 2 * (channel + later_channel)) = {word(0), word(2), word(4), word(6)};
    };
    write(0, 0, &float4::x), write(0, 8, &float4::z), write(1, 0, &float4::y), write(1, 8, &float4::w);
  }
}

DEVICE void spoil_bad_requests(const Problem& problem, const Schedule& schedule) {
  NO_UNROLL
  for (int index = 0; index < problem.forward.batch; ++index) {
    const auto [sequence, first_key, room_first, room_keys] = schedule.requests[index];
    if (!sequence.is_bad()) continue;
    fill_gradients(problem, {index, index + 1}, {sequence.q_first, sequence.q_first + sequence.q_rows},
                   {index, index + 1}, {room_first, room_first + room_keys}, ~0u);
  }
}

template <class Config>
DEVICE void finish(const Params& params) {
  ptx::let_next_kernel_start();
  const auto& [problem, schedule] = params;
  const int heads = problem.forward.heads, kv_heads = problem.forward.kv_heads;
  const bool has_bad_requests = schedule.summary->has_bad_requests;
  const int after_sinks = blockIdx.x - (problem.grad_sinks ? heads : 0);
  const int after_partials = after_sinks - (schedule.splits > 1 ? schedule.most_key_tiles * kv_heads : 0);
  if (after_sinks < 0) {
    sum_sink(problem, schedule, blockIdx.x);
  } else if (after_partials < 0) {
    sum_partials<Config>(problem, schedule, after_sinks / kv_heads, after_sinks % kv_heads);
  } else if constexpr (Config::kIsFused) {
    round_queries<Config>(problem, schedule, after_partials);
  }
  if (problem.grad_token_sinks.data) write_token_sinks<Config>(problem);
  // This launch must not end before the one that it follows.
  if (has_bad_requests || blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
  if (has_bad_requests) spoil_bad_requests(problem, schedule);
}

}  // namespace attngen::backward
