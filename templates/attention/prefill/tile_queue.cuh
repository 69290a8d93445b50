#pragma once

#include <climits>

#include "attention/prefill/hopper/pair.cuh"
#include "attention/prefill/page_check.cuh"
#include "attention/prefill/work.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::prefill {

// Hands a block its tiles. It lives in shared memory, and one whole warp works it.
template <class Config>
class TileQueue : hopper::TicketCounter<Config::kTileBlocks> {
 public:
  // One thread calls this, ahead of a barrier.
  DEVICE void init() {
    hopper::TicketCounter<Config::kTileBlocks>::init();
    cursor_ = first_tile_ = 0;
    checked_ = {~0u >> 1, false};
    ticket_ = ~(blockIdx.x / Config::kTileBlocks);
  }

  DEVICE void take_next(const Problem& problem, const Schedule& schedule, Work<Config>& work) {
    NO_UNROLL
    for (;;) {
      const int ticket = draw(schedule);
      if (ticket >= ticket_count(schedule)) {
        // Later kernels wait only for this one, so it must not end before the decode kernel.
        const int first_block = kUnhoistsEnd ? varying_zero(ticket) : 0;
        if (schedule.is_late && blockIdx.x == first_block) ptx::wait_for_previous_kernel();
        return end(work);
      }
      __syncwarp();
      if (ptx::lane() == 0) ticket_ = ticket;
      if (!find(problem, schedule, ticket, work)) return end(work);
      if (!Config::kSplitsKeys || narrow_to_part(schedule, work)) break;
    }
    if (Config::kDrawsAhead && ptx::lane() == 0) {
      work.find_plain_output(problem, schedule);
      work.has_many_successors = ticket_ + kLateWaves * schedule.blocks.value < ticket_count(schedule);
    }
    if constexpr (Config::kCustomMask != Option::off || Config::kJudgesVariantMask) {
      if (work.is_sparse(problem)) work.steps.template fill<Config>(problem, work.tile, schedule.tile_rows());
    }
    __syncwarp();
  }

 private:
  // In the last waves a block draws its next tile as late as it can, so that all end together.
  static constexpr int kLateWaves = 3;
  // Hoisted, that test spills in these kernels, and unhoisted it spills in others.
  static constexpr bool kUnhoistsEnd = Config::kThreads > 128 && Config::kDimV <= 128;
  static constexpr int kChannels = Config::kTileBlocks * Config::kDimV;  // of a whole tile

  DEVICE static int ticket_count(const Schedule& schedule) {
    return schedule.agenda ? schedule.agenda->tickets : schedule.ticket_count;
  }

  DEVICE int draw(const Schedule& schedule) {
    if (ptx::uniform(ticket_) < 0) {
      // In this order, so that the next kernel may read the agenda without waiting for this one.
      if (!schedule.is_late) ptx::wait_for_previous_kernel();
      ptx::let_next_kernel_start();
      const int block = ~ptx::uniform(ticket_);
      if (!schedule.is_late) return !schedule.agenda || block < schedule.agenda->blocks ? block : INT_MAX;
    }
    if (!schedule.tickets) return dealt_after(ticket_, schedule.blocks);
    return (schedule.agenda ? 0 : gridDim.x / Config::kTileBlocks) + this->count_up(schedule.tickets);
  }

  DEVICE static void end(Work<Config>& work) {
    if (ptx::lane() == 0) work.tile.keys.steps = 0;
    __syncwarp();
  }

  DEVICE const Job& job(const Schedule& schedule) const { return schedule.agenda->job(cursor_); }

  DEVICE Cut cut_of(const Schedule& schedule, int ticket) const {
    if (schedule.agenda) return job(schedule).cut_of(ticket);
    if (!Config::kSplitsKeys || !schedule.parts.splits) return {ticket};
    const Divisor most = schedule.parts.most;
    return {most.quotient(ticket), most.remainder(ticket), most.value, most.quotient(ticket), ticket};
  }

  // False if the tile is too short to have the ticket's part.
  DEVICE bool narrow_to_part(const Schedule& schedule, Work<Config>& work) const {
    if (ptx::lane() == 0) work.result = nullptr;
    if (!schedule.agenda && !schedule.parts.splits) return true;
    const Cut cut = cut_of(schedule, ticket_);
    if (cut.split < 0) return true;
    const int parts = parts_of(work.tile.keys, cut.most_parts);
    if (cut.part >= parts) return false;
    const bool is_combined = parts > 1 || schedule.parts.are_kept;
    float* const result = (schedule.agenda ? schedule.agenda->results : schedule.parts.results) +
                          int64_t{cut.result} * part_result_floats(Config::kRows, kChannels);
    __syncwarp();
    if (ptx::lane() == 0 && is_combined) {
      work.result = reinterpret_cast<typename Work<Config>::Result*>(result);
      work.tile.keys = part_of(work.tile.keys, cut.part, parts, Config::kKeys);
    }
    __syncwarp();
    if (cut.part == 0) {
      SplitTile& split = (schedule.agenda ? schedule.agenda->splits : schedule.parts.splits)[cut.split];
      static_assert(sizeof(Tile) <= 32 * sizeof(int));
      const int word = lesser<int>(ptx::lane(), sizeof(Tile) / sizeof(int) - 1);
      // Beside three consumers or in a pair, no register is free to hold the source's address in advance.
      const int unhoisted = Config::kRows > 128 || Config::kTileBlocks > 1 ? varying_zero(parts) : 0;
      reinterpret_cast<int*>(&split.tile)[word] = reinterpret_cast<const int*>(&work.tile)[word + unhoisted];
      split.parts = is_combined ? parts : 0;
      split.results = result;
      split.rows = Config::kRows, split.channels = kChannels;
    }
    return true;
  }

  // False if a ragged call has no tile for the ticket.
  DEVICE bool find(const Problem& problem, const Schedule& schedule, int ticket, Work<Config>& work) {
    if (schedule.agenda) advance_to_job(*schedule.agenda, ticket);
    int index = cut_of(schedule, ticket).tile;
    Strips strips{0, problem.batch * schedule.packs.value, schedule.tiles_for(problem.q_tokens)};
    if (schedule.agenda) {
      strips = job(schedule).strips;
    } else if (problem.cu_seqlens_q) {
      const int tiles = advance_to_sequence(problem, schedule, index);
      if (tiles == 0) return false;
      strips = {cursor_ * schedule.packs.value, schedule.packs.value, tiles};
      index -= first_tile_;
    }
    if (ptx::lane() == 0) work.tile = tile_in_order<Config>(problem, schedule, strips, index, Config::kKeys);
    __syncwarp();
    if (ptx::lane() == 0)
      work.bad_page = 0, work.tile.template read_scales<Config>(problem);  // apart, to spare registers
    if (Config::kDropout && ptx::lane() == 0)
      work.tile.v_scale *= ptx::rounded_reciprocal(1 - problem.dropout);
    if constexpr (Config::kFollowsSortedLists) {
      if (ptx::lane() == 0)
        attention::walk_places(problem, work.tile, schedule.tile_tokens.value, Config::kKeys);
    }
    check(problem, schedule, work.tile);
    if constexpr (Config::kKeyRanges != Option::off) {
      if (enabled(Config::kKeyRanges, problem.key_ranges.data))
        take_in_key_ranges(problem, schedule, work.tile);
    }
    if (Config::kPaged == Option::off && schedule.agenda) read_staged_keys(job(schedule).staged, work.tile);
    return true;
  }

  DEVICE static void read_staged_keys(const StagedKeys& staged, Tile& tile) {
    if (ptx::lane() == 0) {
      tile.sequence.kv_first = staged.origin(tile.kv_head);
      if (staged.has_bad_page) tile.spoil();
    }
    __syncwarp();
  }

  DEVICE void check(const Problem& problem, const Schedule& schedule, Tile& tile) {
    if (!Config::kIs8Bit && Config::kPaged == Option::off) return;
    __syncwarp();
    attention::check_query_scales<Config>(problem, tile);
    if constexpr (Config::kPaged != Option::off && !Config::kFollowsSortedLists) {
      if (enabled(Config::kPaged, problem.page_table.data) &&
          tile.sequence.q_len > schedule.tile_tokens.value) {
        if (checked_.sequence != tile.sequence.index) {
          const bool is_bad = has_bad_unshared_page<Config>(problem, tile.sequence);
          if (ptx::lane() == 0) checked_ = {uint32_t(tile.sequence.index), is_bad};
        }
        if (ptx::lane() == 0 && checked_.has_bad_page) tile.spoil();
      }
    }
    __syncwarp();
  }

  DEVICE static void take_in_key_ranges(const Problem& problem, const Schedule& schedule, Tile& tile) {
    const int begin = tile.query(0).token, end = begin + schedule.tile_tokens.value;
    const auto mine = attention::hull_of_key_ranges(problem, tile.sequence, begin + ptx::lane(), end, 32);
    const attention::KeySpan hull = {__reduce_min_sync(ptx::kAllLanes, mine.first),
                                     __reduce_max_sync(ptx::kAllLanes, mine.end)};
    if (ptx::lane() == 0)
      tile.keys = walk_in_line<Config>(problem, tile.sequence, begin, end, Config::kKeys, hull);
    __syncwarp();
  }

  DEVICE void advance_to_job(Agenda& agenda, int ticket) {
    const int found = job_holding(agenda, cursor_, [=](const Job& job) { return ticket < job.end_ticket; });
    if (ptx::lane() == 0) cursor_ = found;
    __syncwarp();
  }

  // Moves on to the ragged sequence that owns the tile, 32 at a time. A block's indices only ever rise.
  // Gives the tiles in a strip of that sequence, or 0 if there is none.
  DEVICE int advance_to_sequence(const Problem& problem, const Schedule& schedule, int index) {
    int sequence = cursor_ + ptx::lane(), passed = first_tile_;
    NO_UNROLL
    for (; sequence - ptx::lane() < problem.batch; sequence += 32) {
      const int rows = sequence < problem.batch ? attention::query_rows(problem, sequence) : 0;
      const int strip_tiles = schedule.tiles_for(rows), tiles = strip_tiles * schedule.packs.value;
      const int end = passed + ptx::inclusive_sum(tiles);
      const bool owner = end - tiles <= index && index < end;
      if (const int found = __reduce_max_sync(ptx::kAllLanes, owner ? strip_tiles : 0)) {
        __syncwarp();
        if (owner) cursor_ = sequence, first_tile_ = end - tiles;
        __syncwarp();
        return found;
      }
      passed = __shfl_sync(ptx::kAllLanes, end, 31);
    }
    return 0;
  }

  int cursor_;      // the latest tile's job, or else its ragged sequence
  int first_tile_;  // of that sequence
  struct {
    uint32_t sequence : 31;
    uint32_t has_bad_page : 1;
  } checked_;   // the latest; the portable kernel has only a word to spare
  int ticket_;  // the producer has no register for it; at first, the complement of the block's number
};

}  // namespace attngen::prefill
