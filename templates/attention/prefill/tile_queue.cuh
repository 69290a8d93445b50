#pragma once

#include "attention/prefill/hopper/pair.cuh"
#include "attention/prefill/page_check.cuh"
#include "attention/prefill/work.cuh"

namespace attngen::prefill {

// Hands a block its tiles. It lives in shared memory, and one whole warp works it.
template <class Config>
class TileQueue : hopper::TicketCounter<Config::kTileBlocks> {
 public:
  // One thread calls this, ahead of a barrier.
  DEVICE void init() {
    hopper::TicketCounter<Config::kTileBlocks>::init();
    sequence_ = first_tile_ = 0;
    checked_ = {~0u >> 1, false};
    ticket_ = -1;
  }

  DEVICE void take_next(const Problem& problem, const Schedule& schedule, Work<Config>& work) {
    NO_UNROLL
    for (;;) {
      const int ticket = draw(schedule);
      if (ticket >= schedule.ticket_count) return end(work);
      __syncwarp();
      if (ptx::lane() == 0) ticket_ = ticket;
      if (!find(problem, schedule, Config::kSplitsKeys ? schedule.parts.most.quotient(ticket) : ticket, work))
        return end(work);
      if (!Config::kSplitsKeys || narrow_to_part(schedule.parts, ticket_, work)) break;
    }
    if (Config::kDrawsAhead && ptx::lane() == 0) {
      work.find_plain_output(problem, schedule);
      work.has_many_successors = ticket_ + kLateWaves * schedule.blocks.value < schedule.ticket_count;
    }
    if (work.is_sparse(problem)) work.steps.fill(problem, work.tile, schedule.tile_rows(), Config::kKeys);
    __syncwarp();
  }

 private:
  // In the last waves a block draws its next tile as late as it can, so that all end together.
  static constexpr int kLateWaves = 3;

  DEVICE int draw(const Schedule& schedule) {
    if (ptx::uniform(ticket_) < 0) return blockIdx.x / Config::kTileBlocks;
    if (!schedule.tickets) return dealt_after(ticket_, schedule.blocks);
    return gridDim.x / Config::kTileBlocks + this->count_up(schedule.tickets);
  }

  DEVICE static void end(Work<Config>& work) {
    if (ptx::lane() == 0) work.tile.keys.steps = 0;
    __syncwarp();
  }

  // False if the tile is too short to have the ticket's part.
  DEVICE static bool narrow_to_part(const Parts& parts, int ticket, Work<Config>& work) {
    const int index = parts.most.quotient(ticket), part = ticket - index * parts.most.value;
    const int count = parts_of(work.tile.keys, parts.most.value);
    __syncwarp();
    if (part >= count) return false;
    if (ptx::lane() == 0) {
      work.result =
          count > 1 ? reinterpret_cast<typename Work<Config>::Result*>(parts.results) + ticket : nullptr;
      if (count > 1) work.tile.keys = part_of(work.tile.keys, part, count, Config::kKeys);
    }
    __syncwarp();
    if (parts.counts && part == 0) {
      static_assert(sizeof(Tile) <= 32 * sizeof(int));
      const int word = lesser<int>(ptx::lane(), sizeof(Tile) / sizeof(int) - 1);
      reinterpret_cast<int*>(parts.tiles + index)[word] = reinterpret_cast<const int*>(&work.tile)[word];
      parts.counts[index] = count;
    }
    return true;
  }

  // False if a ragged call has no tile with this index.
  DEVICE bool find(const Problem& problem, const Schedule& schedule, int index, Work<Config>& work) {
    int sequence = 0, sequences = problem.batch, tiles = schedule.tiles_for(problem.q_tokens);
    if (problem.cu_seqlens_q) {
      tiles = advance(problem, schedule, index);
      if (tiles == 0) return false;
      sequence = sequence_;
      sequences = 1;
      index -= first_tile_;
    }
    if (ptx::lane() == 0)
      work.tile = tile_in_order<Config>(problem, schedule, sequence, sequences, tiles, index, Config::kKeys);
    __syncwarp();
    if (ptx::lane() == 0)
      work.bad_page = 0, work.tile.template read_scales<Config>(problem);  // apart, to spare registers
    check(problem, schedule, work.tile);
    if (enabled(Config::kKeyRanges, problem.key_ranges.data))
      take_in_key_ranges(problem, schedule, work.tile);
    return true;
  }

  DEVICE void check(const Problem& problem, const Schedule& schedule, Tile& tile) {
    if (!Config::kIs8Bit && Config::kPaged == Option::off) return;
    __syncwarp();
    attention::check_query_scales<Config>(problem, tile);
    if (enabled(Config::kPaged, problem.page_table.data) &&
        tile.sequence.q_len > schedule.tile_tokens.value) {
      if (checked_.sequence != tile.sequence.index) {
        const bool is_bad = has_bad_unshared_page<Config>(problem, tile.sequence);
        if (ptx::lane() == 0) checked_ = {uint32_t(tile.sequence.index), is_bad};
      }
      if (ptx::lane() == 0 && checked_.has_bad_page) tile.spoil();
    }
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

  // Moves on to the ragged sequence that owns the tile, 32 at a time. A block's indices only ever rise.
  // Gives the tiles in a strip of that sequence, or 0 if there is none.
  DEVICE int advance(const Problem& problem, const Schedule& schedule, int index) {
    int sequence = sequence_ + ptx::lane(), passed = first_tile_;
    NO_UNROLL
    for (; sequence - ptx::lane() < problem.batch; sequence += 32) {
      const int rows = sequence < problem.batch ? attention::query_rows(problem, sequence) : 0;
      const int strip_tiles = schedule.tiles_for(rows), tiles = strip_tiles * schedule.packs.value;
      const int end = passed + ptx::inclusive_sum(tiles);
      const bool owner = end - tiles <= index && index < end;
      if (const int found = __reduce_max_sync(ptx::kAllLanes, owner ? strip_tiles : 0)) {
        __syncwarp();
        if (owner) sequence_ = sequence, first_tile_ = end - tiles;
        __syncwarp();
        return found;
      }
      passed = __shfl_sync(ptx::kAllLanes, end, 31);
    }
    return 0;
  }

  int sequence_, first_tile_;
  struct {
    uint32_t sequence : 31;
    uint32_t has_bad_page : 1;
  } checked_;   // the latest; the portable kernel has only a word to spare
  int ticket_;  // the producer has no register for it
};

}  // namespace attngen::prefill
