// How a decode call is cut into segments.
//
// A tile holds some of a request's query rows for one KV head, and takes a number of rounds, in each of
// which every warp of a block attends 16 keys. All tiles are laid end to end, and each block takes an equal
// stretch. A tile that crosses a boundary is attended in parts, which a second kernel combines.
//
// Where there is nothing to balance, measuring the batch would only cost time: each tile then has blocks of
// its own, which combine their parts as a cluster if they are few enough.
//
// Neighbouring KV heads lie side by side in memory, and DRAM is faster when they are read together. So a team
// of neighbouring blocks takes each stretch, each member for another head.
#pragma once

#include "attention/parts/tile.h"
#include "attention/shared/members.h"

namespace attngen::decode {

using attention::Problem;
using attention::Tile;

constexpr int kStepKeys = 16;
constexpr int kTileOverhead = 1;  // the cost of starting and ending a tile, in rounds

// Batch-invariant calls give every tile blocks of its own, and cut it by its length alone.
constexpr int kInvariantParts = 16, kInvariantRounds = 8;
constexpr int kFewestPartRounds = 3;  // of other tiles with blocks of their own

struct Schedule {
  Divisor group;  // query heads for each KV head
  Divisor tile_rows, warps;
  int decoded_tokens;   // longer requests are left to the prefill kernel
  int expected_tokens;  // what the blocks of a request were counted for
  int blocks;
  int team_count;
  Divisor team;               // it divides both `blocks` and the number of KV heads
  Divisor blocks_per_tile;    // 0 if tiles are laid end to end
  Divisor tiles_per_request;  // of a request of `expected_tokens`
  bool is_clustered;          // the blocks of a tile make a cluster
  int saturating_blocks;      // that keep memory busy with one step in flight for each warp
  // Only where tiles are laid end to end:
  const int* allotted_teams;      // if set, it stands for `team_count`, and the other teams have no work
  const shared::Member* members;  // if set, their shared keys are left out

  HOST_DEVICE int working_teams() const { return allotted_teams ? *allotted_teams : team_count; }
};

struct Request {
  attention::Sequence sequence;
  attention::KeyWalk keys;
  int row_tiles, rounds;
  int tiles;  // for each member of a team

  HOST_DEVICE int tile_cost() const { return kTileOverhead + rounds; }
  HOST_DEVICE int64_t cost() const { return int64_t(tiles) * tile_cost(); }
};

HOST_DEVICE bool is_decoded(const Schedule& schedule, int query_rows) {
  return 0 < query_rows && query_rows <= schedule.decoded_tokens;
}

template <class Config>
HOST_DEVICE bool has_key_list(const Problem& problem) {
  return enabled(Config::kKeyBlocks, problem.key_blocks.lists.data);
}

// Tokens with key lists of their own share no tile.
template <class Config>
HOST_DEVICE int row_tiles_for(const Problem& problem, const Schedule& schedule, int tokens) {
  return Config::kKeyBlocks != Option::off && problem.key_blocks.per_query
             ? tokens * schedule.tile_rows.ceiling(schedule.group.value)
             : schedule.tile_rows.ceiling(tokens * schedule.group.value);
}

HOST_DEVICE int listed_steps(const attention::KeyBlocks& blocks) {
  return greater(blocks.step_blocks > 1 ? ceil_div(blocks.length * blocks.size.value, kStepKeys)
                                        : blocks.length * blocks.steps.value,
                 1);
}

template <class Config>
HOST_DEVICE Request request_of(const Problem& problem, const Schedule& schedule,
                               const attention::Sequence& sequence) {
  Request request;
  request.sequence = sequence;
  const int tokens = is_decoded(schedule, request.sequence.q_rows) ? request.sequence.q_rows : 0;
  const attention::KeySpan ranges = attention::hull_of_key_ranges(
      problem, request.sequence, 0, enabled(Config::kKeyRanges, problem.key_ranges.data) ? tokens : 0);
  request.keys = attention::walk_keys<Config>(problem, request.sequence, 0, tokens, kStepKeys, ranges);
  if (has_key_list<Config>(problem)) request.keys.steps = listed_steps(problem.key_blocks);
  request.row_tiles = row_tiles_for<Config>(problem, schedule, tokens);
  request.tiles = request.row_tiles * schedule.team.quotient(problem.kv_heads);
  request.rounds = schedule.warps.ceiling(request.keys.steps);
  return request;
}

template <class Config>
HOST_DEVICE Request request_at(const Problem& problem, const Schedule& schedule, int index) {
  const int shared_keys = schedule.members ? schedule.members[index].keys : 0;
  Request request = request_of<Config>(problem, schedule, attention::sequence_at(problem, index));
  if (shared_keys) {
    request.keys = request.keys.cut(shared_keys / kStepKeys, request.keys.steps, kStepKeys);
    request.rounds = schedule.warps.ceiling(request.keys.steps);
  }
  return request;
}

// The length of each team's stretch. Tiles that may all cost the same stay whole if that leaves few blocks
// idle.
HOST_DEVICE int quota_of(int64_t total, int teams, int tile_cost) {
  if (total >= 1 << 30) return int(ceil_div<int64_t>(total, teams));
  const int even = ceil_div<uint32_t>(total, teams), whole = round_up(even, tile_cost);
  return whole - even <= even / 24 && int(total) % tile_cost == 0 ? whole : even;
}

// What one block attends of one tile. The parts of a tile lie in consecutive teams.
struct Segment {
  Tile tile;
  int first_round, end_round;
  int parts;  // of the tile; 0 marks the end of a block's segments
  int part;   // which of them this is
};

// A walk over a list of blocks takes the list's steps, and masks them all. Its ends only bound the keys.
template <class Config>
HOST_DEVICE void narrow_for_key_list(const Problem& problem, const Schedule& schedule, Tile& tile) {
  if (problem.key_blocks.per_query) {
    const int tiles_per_token = row_tiles_for<Config>(problem, schedule, 1),
              row_tile = schedule.tile_rows.quotient(tile.first_row);
    tile.first_row = row_tile / tiles_per_token * schedule.group.value +
                     row_tile % tiles_per_token * schedule.tile_rows.value;
    tile.sequence.q_rows = row_tile / tiles_per_token + 1;
  }
  const int end = lesser(tile.query(schedule.tile_rows.value - 1).token + 1, tile.sequence.q_rows);
  tile.keys = attention::walk_keys<Config>(problem, tile.sequence, tile.query(0).token, end, kStepKeys);
  tile.keys.steps = listed_steps(problem.key_blocks);
  tile.keys.clear_end = 0;
}

HOST_DEVICE const int32_t* key_list(const attention::KeyBlocks& blocks, const Tile& tile) {
  const int token = blocks.per_query ? tile.sequence.q_first + tile.sequence.q_rows - 1 : 0;
  return reinterpret_cast<const int32_t*>(blocks.lists.at(tile.sequence.index, token, tile.kv_head));
}

template <class Config>
HOST_DEVICE Tile tile_at(const Problem& problem, const Schedule& schedule, const Request& request, int block,
                         int index) {
  const int head_of_team = request.row_tiles == 1 ? index : index / request.row_tiles;
  const int kv_head = head_of_team * schedule.team.value + schedule.team.remainder(block);
  Tile tile;
  tile.sequence = request.sequence;
  tile.kv_head = kv_head;
  tile.first_head = kv_head * schedule.group.value;
  tile.first_row = (index - head_of_team * request.row_tiles) * schedule.tile_rows.value;
  tile.packed_heads = schedule.group;
  tile.keys = request.keys;
  tile.read_scales<Config>(problem);
  if (has_key_list<Config>(problem)) narrow_for_key_list<Config>(problem, schedule, tile);
  return tile;
}

// The segment of the tile with this `index`, for a block whose stretch of `quota` rounds begins `offset`
// rounds after the tile does. It is empty if the stretch ends within the tile's overhead.
template <class Config>
HOST_DEVICE Segment balanced_segment(const Problem& problem, const Schedule& schedule, const Request& request,
                                     int block, int index, int offset, int quota) {
  const int begin = offset - kTileOverhead, end = begin + quota;
  const int parts_before = ceil_div(greater(begin, 0), quota);
  const int parts_after = ceil_div(greater(request.rounds - end, 0), quota);
  return {tile_at<Config>(problem, schedule, request, block, index), greater(begin, 0),
          lesser(end, request.rounds), parts_before + 1 + parts_after, parts_before};
}

HOST_DEVICE int request_of_block(const Schedule& schedule, int block) {
  return schedule.tiles_per_request.quotient(schedule.blocks_per_tile.quotient(block));
}

// The segment of a block that belongs to one tile; `parts` is 0 if it has none. In a cluster all blocks have
// one, if only an empty one. A request that is longer than expected has further tiles, which the first block
// of each tile takes whole in later passes.
template <class Config>
HOST_DEVICE Segment own_segment(const Problem& problem, const Schedule& schedule,
                                const attention::Sequence& sequence, int block, int pass) {
  const int part = schedule.blocks_per_tile.remainder(block), slot = schedule.blocks_per_tile.quotient(block);
  const int index = schedule.tiles_per_request.remainder(slot) + pass * schedule.tiles_per_request.value;
  const Request request = request_of<Config>(problem, schedule, sequence);
  int quota = schedule.blocks_per_tile.ceiling(request.rounds), parts = schedule.blocks_per_tile.value;
  if (pass > 0) {
    quota = request.rounds, parts = 1;
  } else if (!schedule.is_clustered) {
    quota = problem.batch_invariant ? greater(kInvariantRounds, ceil_div(request.rounds, kInvariantParts))
                                    : greater(kFewestPartRounds, quota);
    parts = ceil_div(request.rounds, quota);
  }
  if (index >= request.tiles || part >= parts) return {};
  return {tile_at<Config>(problem, schedule, request, block, index), part * quota,
          lesser((part + 1) * quota, request.rounds), parts, part};
}

}  // namespace attngen::decode
