// The recurrence itself, in float32. A block holds rows of one state in registers, and takes a request's
// tokens one at a time, so a decode step reads and writes the state once. This launch also answers for bad
// requests and unused rows, and plans the long requests for the chunked kernel.
#pragma once

#include "linear/step/filled_rows.cuh"
#include "linear/step/log.cuh"
#include "linear/step/planner.cuh"
#include "linear/step/state.cuh"

namespace attngen::linear::step {

// Has each warp stage some of the tokens, and then all visit each in order.
template <class Stage, class Visit>
DEVICE void for_each_token(Token (&staged)[kStagedTokens], int count, Stage stage, Visit visit) {
  NO_UNROLL
  for (int first = 0; first < count; first += kStagedTokens) {
    const int some = lesser(count - first, kStagedTokens);
    __syncthreads();
    NO_UNROLL
    for (int i = threadIdx.x / kWarpLanes; i < some; i += kWarps) stage(staged[i], first + i);
    __syncthreads();
    NO_UNROLL
    for (int i = 0; i < some; ++i) visit(staged[i], first + i);
  }
}

DEVICE void attend(const Problem& problem, const Request& request, Log log, Place place) {
  __shared__ Token staged[kStagedTokens];
  const Batch& batch = problem.batch;
  const bool replays = problem.replay.log.data, logs = replays && request.write_slot != kNoSlot;
  const auto logged = [&](int token) {
    return Log::row_of(problem.replay, request.write_slot, place.head, token);
  };
  // Until the last rows have replayed the log, its keys must stay.
  const bool logs_keys = logs && place.first_row + rows_at_once(problem.key_dim) >= problem.value_dim;

  State state(problem, place);
  state.load(problem.source, request.read_slot);
  for_each_token(
      staged, log.accepted,
      [&](Token& token, int t) {
        stage_logged_token(token, problem, logged(t), place.unhoisted(t).first_row);
      },
      [&](const Token& token, int) { state.replay(token); });
  if (log.is_spent || !request.length) state.store(request.write_slot);

  Checkpoint checkpoint = Checkpoint::first_after(batch, request.index, 0);
  for_each_token(
      staged, request.length,
      [&](Token& token, int t) {
        stage_token(token, problem, place.unhoisted(t), request.first + t);
        if (logs_keys) log_keys(token, problem.key_dim, logged(log.first_free() + t));
      },
      [&](const Token& token, int t) {
        const int parent = batch.parent_of(request.index, t);
        if (parent != t - 1)
          state.load(problem.state, batch.slot_in(batch.draft_slots, request.index, parent));
        const State::Result result = state.advance(token);
        if (result.row >= 0) {
          const float skipped = problem.skip.data ? load(problem.skip, place.head, result.row) * result.v : 0;
          char* const out = problem.out.at(request.index, request.first + t, place.head);
          store_one(problem.dtype, out + 2 * result.row, result.out + skipped);
          if (logs) logged(log.first_free() + t)[2 * problem.key_dim + result.row] = result.u;
        }

        int slot = batch.draft_slots.data ? batch.slot_in(batch.draft_slots, request.index, t) : kNoSlot;
        if (t + 1 == checkpoint.offset)
          slot = checkpoint.slot, checkpoint = checkpoint.next(batch, request.index);
        const int last_slot = t + 1 == request.length && !replays ? request.write_slot : kNoSlot;
        NO_UNROLL
        for (int i = 0; i < 2; ++i) state.store(i ? last_slot : slot);
      });
}

DEVICE void serve(const Params& params, int block) {
  const Problem& problem = params.problem;
  const int request_head = params.row_blocks.quotient(block), row_block = params.row_blocks.remainder(block);
  const int index = params.heads.quotient(request_head), head = params.heads.remainder(request_head);
  Request request(problem.batch, index, params.alarm);
  const Log log = problem.replay.log.data ? Log(problem, request, head, params.alarm) : Log();

  const int64_t first_unserved = (request.is_bad ? 0 : request.length) + row_block * kWarps;
  NO_UNROLL
  for (int64_t t = first_unserved + threadIdx.x / kWarpLanes; t < request.rows;
       t += params.row_blocks.value * kWarps)
    fill_row(problem, index, request.first + int(t), head, request.is_bad ? ~0u : 0);

  const int rows = rows_at_once(problem.key_dim);
  const auto for_each_place = [&](auto visit) {
    NO_UNROLL
    for (int row = row_block * rows; row < problem.value_dim; row += params.row_blocks.value * rows)
      visit(Place{index, head, row}.unhoisted(row));
  };
  if (request.is_bad) {
    if (!problem.batch.state_is_result()) return;
    return for_each_place([&](Place place) {
      State state(problem, place);
      state.fill(bit_cast<float>(~0u));
      state.store(index);
    });
  }
  if (params.pieces.relays(request.length)) {  // either piece may write the slot before the other has read it
    return for_each_place([&](Place place) {
      State state(problem, place);
      state.load(problem.source, request.read_slot);
      state.store(params.pieces.ends, 0);
    });
  }
  const bool is_padding = !request.length && request.write_slot == kNoSlot;
  if (is_padding || request.length > params.longest) return;
  for_each_place([&](Place place) { attend(problem, request, log, place); });
  if (!problem.replay.log.data || request.write_slot == kNoSlot) return;
  __syncthreads();  // all have read the counts
  int* const counts = Log::counts_of(problem.replay, request.write_slot, head);
  if (threadIdx.x == 0) counts[0] = log.first_free(), counts[1] = request.length;
}

DEVICE void run(const Params& params) {
  const int block = int(blockIdx.x) - params.planners;
  if (block < 0) return plan_pieces(params);
  if (block < params.clearers) return clear_unused_rows(params, block);
  serve(params, block - params.clearers);
}

}  // namespace attngen::linear::step
