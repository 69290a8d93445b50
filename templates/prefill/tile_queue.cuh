#pragma once

#include "prefill/work.cuh"

namespace attngen::prefill {

// Hands a block its tiles. It lives in shared memory, and one whole warp works it.
template <class Config>
class TileQueue {
 public:
  DEVICE void take_first(const Problem& problem, const Schedule& schedule, Work<Config>& work) {
    if (ptx::lane() == 0) sequence_ = first_ticket_ = 0;
    __syncwarp();
    find(problem, schedule, blockIdx.x, work);
  }

  DEVICE void take_next(const Problem& problem, const Schedule& schedule, Work<Config>& work) {
    if (!schedule.tickets) return end(work);
    const int drawn = ptx::lane() == 0 ? atomicAdd(schedule.tickets, 1) : 0;
    find(problem, schedule, gridDim.x + ptx::uniform(drawn), work);
  }

 private:
  DEVICE static void end(Work<Config>& work) {
    if (ptx::lane() == 0) work.tile.keys.steps = 0;
    __syncwarp();
  }

  DEVICE void find(const Problem& problem, const Schedule& schedule, int ticket, Work<Config>& work) {
    int sequence = 0, sequences = problem.batch;
    if (problem.cu_seqlens_q) {
      if (!advance(problem, schedule, ticket)) return end(work);
      sequence = sequence_;
      sequences = 1;
      ticket -= first_ticket_;
    } else if (ticket >= problem.batch * schedule.packs.value * schedule.tiles_for(problem.q_tokens)) {
      return end(work);
    }
    if (ptx::lane() == 0)
      work.tile = tile_in_order<Config>(problem, schedule, sequence, sequences, ticket, Config::kKeys);
    __syncwarp();
    if (enabled(Config::kKeyRanges, problem.key_ranges.data))
      take_in_key_ranges(problem, schedule, work.tile);
    if (work.is_sparse(problem)) work.steps.fill(problem, work.tile, Config::kRows, Config::kKeys);
    __syncwarp();
  }

  DEVICE static void take_in_key_ranges(const Problem& problem, const Schedule& schedule, Tile& tile) {
    const int begin = tile.query(0).token, end = begin + schedule.tile_tokens.value;
    const auto mine = attention::hull_of_key_ranges(problem, tile.sequence, begin + ptx::lane(), end, 32);
    const attention::KeySpan hull = {__reduce_min_sync(ptx::kAllLanes, mine.first),
                                     __reduce_max_sync(ptx::kAllLanes, mine.end)};
    if (ptx::lane() == 0)
      tile.keys = attention::walk_keys<Config>(problem, tile.sequence, begin, end, Config::kKeys, hull);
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
