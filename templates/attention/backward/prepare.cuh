// The second launch writes the items, clears the gradients if tiles will leave rows out, and gives each query
// its statistics: the LSE in base 2, and δ = Σ dO ⊙ O - dLSE.
#pragma once

#include "attention/backward/items.h"
#include "device/ptx/dependent_launch.cuh"
#include "device/ragged_search.cuh"
#include "device/softmax.cuh"

namespace attngen::backward {

DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * kHelperThreads + threadIdx.x; }
DEVICE int64_t threads_in_grid() { return int64_t{gridDim.x} * kHelperThreads; }

// The whole grid gives every byte of some tokens' rows one value. 0xff is NaN in either dtype.
DEVICE void fill_rows(const Rows& rows, Span outer, Span tokens, int heads, int channels, uint32_t word) {
  constexpr int kRowThreads = 8;
  const uint32_t per_outer = tokens.end - tokens.first;
  const uint32_t count = (outer.end - outer.first) * per_outer * heads;
  NO_UNROLL
  for (int64_t index = thread_in_grid() / kRowThreads; index < count;
       index += threads_in_grid() / kRowThreads) {
    const uint32_t token = uint32_t(index) / heads;
    auto* row = reinterpret_cast<uint4*>(
        rows.at(outer.first + token / per_outer, tokens.first + token % per_outer, index - token * heads));
    NO_UNROLL
    for (int chunk = threadIdx.x % kRowThreads; chunk < channels / Chunk::kChannels; chunk += kRowThreads)
      row[chunk] = {word, word, word, word};
  }
}

DEVICE void fill_gradients(const Problem& problem, Span q_outer, Span queries, Span kv_outer, Span keys,
                           uint32_t word) {
  const attention::Problem& forward = problem.forward;
  NO_UNROLL
  for (int i = 0; i < 3; ++i) {
    fill_rows(i == 0   ? problem.grad_q
              : i == 1 ? problem.grad_k
                       : problem.grad_v,
              i ? kv_outer : q_outer, i ? keys : queries, i ? forward.kv_heads : forward.heads,
              i < 2 ? forward.head_dim.qk : forward.head_dim.v, word);
  }
}

// `make(request, index of the tile, lane, ticket)` gives an item.
template <class Make>
DEVICE void write_items(const Schedule& schedule, const Tiling& tiling, int batch, Make make) {
  const int lanes = tiling.order.lanes, count = tiling.offsets[batch] * lanes;
  NO_UNROLL
  for (int64_t index = thread_in_grid(); index < count; index += threads_in_grid()) {
    const int tile = int(index) / lanes, lane = int(index) % lanes;
    const int request = owner_of_tile(tiling.offsets, batch, tile), within = tile - tiling.offsets[request];
    const Ticket ticket = ticket_of(tiling, batch, request, within, lane);
    Item item = make(schedule.requests[request], within, lane, ticket);
    item.first_slot = schedule.slots[request];
    item.partial = index;
    tiling.items[ticket.number] = item;
  }
}

template <class Config>
DEVICE void write_items(const attention::Problem& problem, const Schedule& schedule) {
  const int group = problem.heads / problem.kv_heads, splits = schedule.splits;
  write_items(schedule, schedule.keys, problem.batch,
              [&](const Request& request, int tile, int lane, Ticket ticket) {
                Item item = key_tile(problem, request, tile, Config::kHeld, Config::kWidth);
                const int split = lane % splits, first = split * group / splits;
                item.kv_head = lane / splits;
                item.first_head = item.kv_head * group + first;
                item.heads = (split + 1) * group / splits - first;
                item.steps = step_count(item, Config::kWidth);
                const int wave = schedule.keys.order.wave;
                item.ascends = wave && ticket.in_section / wave % 2;
                return item;
              });
  if constexpr (!Config::kIsFused) {
    write_items(schedule, schedule.queries, problem.batch,
                [&](const Request& request, int from_last, int head, Ticket) {
                  const int tile = (request.sequence.q_len - 1) / Config::Spec::held - from_last;
                  Item item = query_tile(problem, request, tile, Config::Spec::held);
                  item.kv_head = head / group;
                  item.first_head = head, item.heads = 1;
                  item.steps = step_count(item, Config::Spec::keys);
                  item.ascends = true;
                  return item;
                });
  }
}

// The sink's share of a row. An infinite sink has all of it.
DEVICE float sink_weight(float sink, float lse) {
  return sink == ATTNGEN_MINUS_INFINITY ? 0.f : sink == lse ? 1.f : ptx::exp2((sink - lse) * kLog2E);
}

DEVICE float float_at(const Rows& rows, int outer, int token, int head) {
  return *reinterpret_cast<const float*>(rows.at(outer, token, head));
}

// Whether the rounding of a row's LSE would show in its weights. Under a bias, even -inf may be such a
// rounding.
DEVICE bool is_coarse(const attention::Problem& problem, float lse) {
  if (lse == ATTNGEN_MINUS_INFINITY) return problem.bias.data || problem.distance_bias.data;
  return 1024 <= fabsf(lse) && lse < -ATTNGEN_MINUS_INFINITY;
}

// This lane's share of Σ dO ⊙ O.
template <class Config, int kRowThreads>
DEVICE float product_of_rows(const char* out, const char* grad_out, int channels) {
  float sum = 0;
  UNROLL
  for (int i = 0; i < Config::kDimV / Chunk::kChannels; i += kRowThreads) {
    const int chunk = i + threadIdx.x % kRowThreads;
    const bool exists = chunk * Chunk::kChannels < channels;
    const uint4 a = exists ? __ldg(reinterpret_cast<const uint4*>(out) + chunk) : uint4{};
    const uint4 b = exists ? __ldg(reinterpret_cast<const uint4*>(grad_out) + chunk) : uint4{};
    const auto add = [&](uint32_t x, uint32_t y) {
      const float2 xs = ptx::unpack<Config::kDtype>(x), ys = ptx::unpack<Config::kDtype>(y);
      sum = fmaf(xs.x, ys.x, fmaf(xs.y, ys.y, sum));
    };
    add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w);
  }
  return sum;
}

// Rows that are padding or see no key get an LSE of +inf, which makes their weights 0.
template <class Config>
DEVICE void write_statistics(const Problem& problem, const Schedule& schedule, int slot, int head) {
  constexpr int kRowThreads = 8, kAtOnce = kHelperThreads / kRowThreads, kRows = Config::kWidth;
  constexpr int kRounds = ceil_div(kRows, kAtOnce);
  static_assert(kRounds <= kRowThreads);
  const attention::Problem& forward = problem.forward;
  const int request = likely_owner(schedule.slots, forward.batch, slot);
  const Sequence sequence = schedule.requests[request].sequence;
  const int first = (slot - schedule.slots[request]) * kRows, live = lesser(sequence.q_len - first, kRows);

  // Of a row's threads, the nth looks after it in the nth round.
  const int own_row = threadIdx.x % kRowThreads * kAtOnce + threadIdx.x / kRowThreads;
  const int own_token = sequence.q_first + first + own_row;
  const float lse = own_row < live ? float_at(forward.lse, request, own_token, head) : ATTNGEN_MINUS_INFINITY;
  const float grad_lse =
      own_row < live && problem.grad_lse.data ? float_at(problem.grad_lse, request, own_token, head) : 0.f;
  float products[kRounds], product = 0;
  UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const int row = round * kAtOnce + threadIdx.x / kRowThreads, token = sequence.q_first + first + row;
    products[round] = product_of_rows<Config, kRowThreads>(forward.out.at(request, token, head),
                                                           problem.grad_out.at(request, token, head),
                                                           row < live ? forward.head_dim.v : 0);
  }
  const auto add = [](float a, float b) { return a + b; };
  UNROLL
  for (int round = 0; round < kRounds; ++round) {
    const float sum = ptx::reduce_lanes<kRowThreads>(products[round], add);
    if (threadIdx.x % kRowThreads == round) product = sum;
  }

  const int64_t place = int64_t{slot} * forward.heads + head;
  const bool is_empty = lse == ATTNGEN_MINUS_INFINITY, is_redone = own_row < live && is_coarse(forward, lse);
  if (is_redone) schedule.summary->has_coarse_rows = true;
  if (own_row < kRows) {
    float* statistics = schedule.statistics + place * kStatistics * kRows + statistic_place(own_row);
    statistics[0] = is_empty ? -ATTNGEN_MINUS_INFINITY : lse * kLog2E;
    statistics[kRows] = is_empty && !is_redone ? 0.f : product - grad_lse;
    statistics[2 * kRows] = 0;
  }
  if (Config::kIsFused && threadIdx.x < kSumParts) schedule.turns[place * kSumParts + threadIdx.x] = 0;
  if (problem.grad_sinks) {
    const float term = is_empty ? 0.f : sink_weight(forward.sinks.at(request, head), lse) * product;
    const float terms = ptx::reduce_lanes<32>(term, add);
    if (ptx::lane() == 0) schedule.sink_terms[place * kHelperWarps + threadIdx.x / 32] = terms;
  }
}

template <class Config>
DEVICE void prepare(const Params& params) {
  ptx::follow_previous_kernel();
  const auto& [problem, schedule] = params;
  const attention::Problem& forward = problem.forward;
  const int slot = blockIdx.x / forward.heads;
  if (slot < schedule.slots[forward.batch])
    write_statistics<Config>(problem, schedule, slot, blockIdx.x % forward.heads);
  write_items<Config>(forward, schedule);
  if (schedule.summary->has_unused_rows) {
    fill_gradients(problem, {0, forward.cu_seqlens_q ? 1 : forward.batch}, {0, forward.q_tokens},
                   {0, forward.kv_outer}, {0, forward.kv_tokens}, 0);
  }
}

}  // namespace attngen::backward
