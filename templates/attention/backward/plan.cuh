// The first launch: one warp reads the lengths, and numbers each request's slots and tiles.
#pragma once

#include "attention/backward/items.h"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::backward {

// Passes over the requests, 32 at a time.
class RunningSum {
 public:
  // The sum over the requests before this lane's.
  DEVICE int add(int count) {
    const int through = total_ + ptx::inclusive_sum(count);
    total_ = ptx::broadcast(through, 31);
    return through - count;
  }
  DEVICE int total() const { return total_; }

 private:
  int total_ = 0;
};

class RunningMaximum {
 public:
  // The maximum over the requests before this lane's.
  DEVICE int add(int value) {
    value = greater(value, most_);
    UNROLL
    for (int distance = 1; distance < 32; distance *= 2)
      value = greater(value, __shfl_up_sync(ptx::kAllLanes, value, distance));
    const int of_lower_lanes = __shfl_up_sync(ptx::kAllLanes, value, 1), before = most_;
    most_ = ptx::broadcast(value, 31);
    return ptx::lane() == 0 ? before : of_lower_lanes;
  }

 private:
  int most_ = 0;
};

// Offsets that fall and rise again can give a request the rows of a much earlier one. It loses them, so that
// no two tiles write one row and all fit the workspace.
DEVICE void keep_clear(int& first, int& count, int taken, attention::Flaw& flaw, Demand demand) {
  if (count == 0 || first >= taken) return;
  flaw.unless(false, demand, first);
  count = greater(first + count - taken, 0);
  first = taken;
}

template <class Config>
DEVICE void plan(const Params& params) {
  ptx::let_next_kernel_start();
  const attention::Problem& problem = params.problem.forward;
  const Schedule& schedule = params.schedule;
  RunningSum slots, key_tiles, query_tiles;
  RunningMaximum query_ends, key_ends;
  int64_t used_rows = 0;
  bool has_bad_requests = false;
  NO_UNROLL
  for (int64_t first = 0; first < problem.batch; first += 32) {
    const bool exists = first + ptx::lane() < problem.batch;
    const int index = exists ? first + ptx::lane() : 0;
    attention::Flaw flaw;
    Sequence sequence = exists ? attention::sequence_at(problem, index, flaw) : Sequence{};
    RaggedRows room = attention::rows_of(problem.cu_seqlens_k, index, problem.batch, problem.kv_room);
    if (sequence.kv_len == 0 && !flaw.exists()) room.count = 0;
    if (problem.cu_seqlens_q) {
      const int taken = query_ends.add(sequence.q_rows ? sequence.q_first + sequence.q_rows : 0);
      keep_clear(sequence.q_first, sequence.q_rows, taken, flaw, Demand::cu_seqlens_q);
    }
    if (problem.cu_seqlens_k) {
      const int taken = key_ends.add(room.count ? room.first + room.count : 0);
      keep_clear(room.first, room.count, taken, flaw, Demand::cu_seqlens_k);
    }
    if (flaw.exists()) {
      problem.alarm.raise(flaw.demand, index, flaw.value);
      sequence.kv_first = -1, sequence.kv_len = 0;
      has_bad_requests = true;
    }

    const int first_key = sequence.kv_len ? first_key_in_use(problem, sequence) : 0;
    const int keys = sequence.kv_len - first_key, queries = keys ? sequence.q_len : 0;
    used_rows += queries + keys;
    const int first_slot = slots.add(ceil_div(queries, Config::kWidth));
    const int first_key_tile = key_tiles.add(ceil_div(keys, Config::kHeld));
    const int first_query_tile = query_tiles.add(ceil_div(queries, Config::Spec::held));
    if (!exists) continue;
    schedule.requests[index] = {sequence, first_key, room.first, room.count};
    schedule.slots[index] = first_slot;
    schedule.keys.offsets[index] = first_key_tile;
    schedule.queries.offsets[index] = first_query_tile;
  }

  used_rows = ptx::reduce_lanes<32>(static_cast<long long>(used_rows), [](auto a, auto b) { return a + b; });
  has_bad_requests = __any_sync(ptx::kAllLanes, has_bad_requests);
  if (ptx::lane() != 0) return;
  const int64_t rows = int64_t{problem.cu_seqlens_q ? 1 : problem.batch} * problem.q_tokens +
                       int64_t{problem.kv_outer} * problem.kv_tokens;
  *schedule.summary = {{}, used_rows < rows, has_bad_requests, /*has_coarse_rows=*/false};
  schedule.slots[problem.batch] = slots.total();
  schedule.keys.offsets[problem.batch] = key_tiles.total();
  schedule.queries.offsets[problem.batch] = query_tiles.total();
}

}  // namespace attngen::backward
