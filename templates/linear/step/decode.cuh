// Decode steps, and drafts by snapshots. Their time is that of moving the states, and of the longest run of
// instructions in a warp, all of which come cold from memory. So while kWarps warps fetch kDecodeRows rows of
// a state each, one more brings a token's vectors and another its gates. A lane has four channels.
#pragma once

#include "device/ptx/barriers.cuh"
#include "linear/gates.cuh"
#include "linear/lane_sums.cuh"
#include "linear/step/filled_rows.cuh"
#include "linear/step/lane_rows.cuh"

namespace attngen::linear::step::decode {

constexpr int kRowLanes = kWarpLanes / kDecodeRows;  // that get one row's results
static_assert(kWarps * kDecodeRows == kWarpLanes);

using Rows = LaneRows<kDecodeRows, 1>;

struct Token {
  float4 queries[kWarpLanes], keys[kWarpLanes], decays[kWarpLanes];
  float v[kWarpLanes], skipped[kWarpLanes];  // of the block's rows
  float beta, k_dot_q;

  DEVICE float4 q(int) const { return queries[ptx::lane()]; }
  DEVICE float4 k(int) const { return keys[ptx::lane()]; }
  DEVICE float4 decay(int) const { return decays[ptx::lane()]; }
};

DEVICE void meet() { ptx::named_barrier_sync(1, kDecodeThreads); }

DEVICE void stage_vectors(Token& token, const Problem& problem, Place place, int row) {
  const int lane = ptx::lane(), key_head = problem.group.quotient(place.head),
            own_row = place.first_row + lane;
  const bool has_channels = 4 * lane < problem.key_dim, has_row = own_row < problem.value_dim;
  const Real dtype = problem.dtype == Real::fp16 ? Real::fp16 : Real::bf16;
  const FetchedFour raw_q(dtype, problem.q.at(place.request, row, key_head) + 8 * lane, has_channels);
  const FetchedFour raw_k(dtype, problem.k.at(place.request, row, key_head) + 8 * lane, has_channels);
  const Fetched v(dtype, problem.v.at(place.request, row, place.head) + 2 * own_row, has_row);
  const Fetched skip(problem.skip, has_row, place.head, own_row);

  const auto dot = [](float4 a, float4 b) { return sum_of_lanes(plus_dot(0, a, b)); };
  const float4 q = raw_q.values(), k = raw_k.values();
  const float q_squares = dot(q, q), k_squares = dot(k, k), k_dot_q = dot(k, q);
  const float q_scale = problem.scale * (problem.normalises ? rsqrtf(q_squares + kNormEpsilon) : 1);
  const float k_scale = problem.normalises ? rsqrtf(k_squares + kNormEpsilon) : 1;
  token.queries[lane] = times(q, fourfold(q_scale)), token.keys[lane] = times(k, fourfold(k_scale));
  token.v[lane] = v.value(), token.skipped[lane] = problem.skip.data ? skip.value() * v.value() : 0;
  token.k_dot_q = k_dot_q * k_scale * q_scale;
}

DEVICE void stage_gates(Token& token, const Problem& problem, Place place, int row) {
  const int lane = ptx::lane();
  const FetchedGates fetched(problem.gates, place.request, row, place.head, true);
  if (problem.mixer != Mixer::kda) {
    const TokenGates gates = fetched.activated();
    token.decays[lane] = fourfold(decay_of(gates.log_decay)), token.beta = gates.beta;
    return;
  }
  const Reals& gate = problem.gates.gate;
  const bool has_channels = 4 * lane < problem.key_dim;
  const FetchedFour raw(gate.dtype, gate.address(place.request, row, place.head, 4 * lane), has_channels);
  Fetched biases[4];
  UNROLL
  for (int i = 0; i < 4; ++i) biases[i] = {problem.gates.bias, has_channels, place.head, 4 * lane + i};
  const float4 four = raw.values();
  float x[4] = {four.x, four.y, four.z, four.w};
  UNROLL
  for (int i = 0; i < 4; ++i) x[i] += biases[i].value();
  to_log_decays(x, problem.gates, fetched.rate());
  token.decays[lane] = {decay_of(x[0]), decay_of(x[1]), decay_of(x[2]), decay_of(x[3])};
  token.beta = fetched.beta();
}

// Gives the result of the lane's row, which is `own_row` of the block's.
DEVICE float advance(const Problem& problem, Rows& rows, const Token& token, int own_row) {
  float out;
  rows.advance(token, [&](auto& u, auto& s_k, auto& s_q) {
    const auto whole = [](Rows::Numbers& parts) { return sum_of_lanes<kRowLanes>(scattered_sum(parts)); };
    const RowResult found(problem, token.beta, token.k_dot_q, token.v[own_row], whole(s_k), whole(s_q));
    UNROLL
    for (int i = 0; i < kDecodeRows; ++i) u[i] = __shfl_sync(ptx::kAllLanes, found.u, i * kRowLanes);
    out = found.out + token.skipped[own_row];
  });
  return out;
}

// With what the host has ruled out as constants, so that its code is left out.
template <bool kIsSingle>
DEVICE Batch narrowed(Batch batch) {
  batch.checkpoints = 0;
  if (kIsSingle) batch.offsets.data = batch.draft_slots.data = batch.parents.data = nullptr, batch.tokens = 1;
  return batch;
}

// Here and in `carry_rows`, the block meets once for each of the request's rows, when it is staged.
template <bool kIsSingle>
DEVICE void stage_tokens(Token (&tokens)[2], const Problem& problem, Place place) {
  const RaggedRows rows = narrowed<kIsSingle>(problem.batch).rows_of(place.request);
  NO_UNROLL
  for (int t = 0; t < rows.count; ++t) {
    Token& token = tokens[t % 2];
    if (threadIdx.x / kWarpLanes == kWarps) {
      stage_vectors(token, problem, place.unhoisted(t), rows.first + t);
    } else {
      stage_gates(token, problem, place.unhoisted(t), rows.first + t);
    }
    meet();
  }
}

template <bool kIsSingle>
DEVICE void carry_rows(const Token (&tokens)[2], const Params& params, Place place) {
  const Problem& problem = params.problem;
  const int own_row = threadIdx.x / kRowLanes,
            first_row = place.first_row + own_row / kDecodeRows * kDecodeRows;
  const bool has_rows = first_row < problem.value_dim;
  const auto home_in = [&](const Reals& pool, int slot) {
    return Rows::Home{pool, pool.address(slot, place.head, first_row), ptx::lane(), problem.key_dim};
  };

  const Batch batch = narrowed<kIsSingle>(problem.batch);
  const Request request(batch, place.request, params.alarm);
  const float unserved = request.is_bad ? bit_cast<float>(~0u) : 0;
  Rows rows;
  rows.fill(unserved);
  const auto load = [&](const Reals& pool, int slot) {
    if (has_rows && slot != kNoSlot) rows.load(home_in(pool, slot));
  };
  const auto store = [&](int slot) {
    if (has_rows && slot != kNoSlot) rows.store(home_in(problem.state, slot));
  };
  load(problem.source, request.is_bad ? kNoSlot : request.read_slot);

  const int slot = !request.is_bad ? request.write_slot : batch.state_is_result() ? place.request : kNoSlot;
  const int length = request.is_bad ? 0 : request.length;
  char* result = problem.out.at(place.request, request.first, place.head) + 2 * (place.first_row + own_row);
  NO_UNROLL
  for (int t = 0; t < request.rows; ++t, result += problem.out.token_stride) {
    const bool is_draft = batch.draft_slots.data && t < length;
    const int parent = is_draft ? batch.parent_of(place.request, t) : t - 1;
    const int own_slot = is_draft ? batch.slot_in(batch.draft_slots, place.request, t) : kNoSlot;
    if (parent != t - 1) load(problem.state, batch.slot_in(batch.draft_slots, place.request, parent));
    meet();
    const float out = t < length ? advance(problem, rows, tokens[t % 2], own_row) : unserved;
    store(own_slot);
    if (has_rows && ptx::lane() % kRowLanes == 0) store_one(problem.dtype, result, out);
  }
  store(slot);
}

// kIsSingle: the shapes give each request one token, and there are no drafts.
template <bool kIsSingle>
DEVICE void run(const Params& params) {
  __shared__ Token tokens[2];
  const int block = int(blockIdx.x) - (kIsSingle ? 0 : params.clearers);
  if (!kIsSingle && block < 0) return clear_unused_rows(params, blockIdx.x);
  const int request_head = params.row_blocks.quotient(block);
  const Place place{params.heads.quotient(request_head), params.heads.remainder(request_head),
                    params.row_blocks.remainder(block) * kWarps * kDecodeRows};
  if (threadIdx.x < kThreads) return carry_rows<kIsSingle>(tokens, params, place);
  stage_tokens<kIsSingle>(tokens, params.problem, place);
}

}  // namespace attngen::linear::step::decode
