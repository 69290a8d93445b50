#pragma once

#include "prefill/schedule.h"
#include "ptx/warp.cuh"

namespace attngen::prefill {

// Hands a block its tiles. It lives in shared memory, and one whole warp works it.
class TileQueue {
 public:
  DEVICE void take_first(const Problem& problem, const Schedule& schedule, int keys_per_step, Tile& tile) {
    if (ptx::lane() == 0) sequence_ = first_ticket_ = 0;
    __syncwarp();
    find(problem, schedule, keys_per_step, blockIdx.x, tile);
  }

  DEVICE void take_next(const Problem& problem, const Schedule& schedule, int keys_per_step, Tile& tile) {
    if (!schedule.tickets) return end(tile);
    const int drawn = ptx::lane() == 0 ? atomicAdd(schedule.tickets, 1) : 0;
    find(problem, schedule, keys_per_step, gridDim.x + ptx::uniform(drawn), tile);
  }

  DEVICE static bool is_end(const Tile& tile) { return tile.keys.steps == 0; }

 private:
  DEVICE static void end(Tile& tile) {
    if (ptx::lane() == 0) tile.keys.steps = 0;
    __syncwarp();
  }

  DEVICE void find(const Problem& problem, const Schedule& schedule, int keys_per_step, int ticket,
                   Tile& tile) {
    int sequence = 0, sequences = problem.batch;
    if (problem.cu_seqlens_q) {
      if (!advance(problem, schedule, ticket)) return end(tile);
      sequence = sequence_;
      sequences = 1;
      ticket -= first_ticket_;
    } else if (ticket >= problem.batch * schedule.packs.value * schedule.tiles_for(problem.q_tokens)) {
      return end(tile);
    }
    if (ptx::lane() == 0) tile = tile_in_order(problem, schedule, sequence, sequences, ticket, keys_per_step);
    __syncwarp();
  }

  // Moves on to the ragged sequence that owns the ticket, 32 at a time. A block's tickets only ever rise.
  DEVICE bool advance(const Problem& problem, const Schedule& schedule, int ticket) {
    int sequence = sequence_ + ptx::lane(), passed = first_ticket_;
    NO_UNROLL
    for (; sequence - ptx::lane() < problem.batch; sequence += 32) {
      const int rows = sequence < problem.batch ? attention::query_rows(problem, sequence) : 0;
      const int tickets = schedule.tiles_for(rows) * schedule.packs.value;
      const int end = passed + ptx::inclusive_sum(tickets);
      const bool owner = end - tickets <= ticket && ticket < end;
      if (__any_sync(ptx::kAllLanes, owner)) {
        __syncwarp();
        if (owner) sequence_ = sequence, first_ticket_ = end - tickets;
        __syncwarp();
        return true;
      }
      passed = __shfl_sync(ptx::kAllLanes, end, 31);
    }
    return false;
  }

  int sequence_, first_ticket_;
};

}  // namespace attngen::prefill
