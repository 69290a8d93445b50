#include "attention/decode/launch.h"

#include <limits>
#include <numeric>

#include "attention/agenda/rates.h"
#include "attention/dispatch_key.h"
#include "attention/lists/launch.h"
#include "attention/prefill/launch.h"
#include "generated/keys.h"
#include "host/device.h"
#include "host/driver.h"
#include "host/error.h"

namespace attngen::decode {
namespace {

constexpr int kNarrowRows = 16, kWideRows = 32;
constexpr int kMostRows = 256;
constexpr int kLargestTeam = 32;
constexpr int kLargestTeamInCompany = 4;  // in multiprocessors

int group_of(const Problem& problem) { return problem.heads / problem.kv_heads; }

// The most rows that should share a read of the keys. Heads above 128 have no wide tiles.
int most_tile_rows(const Problem& problem, const Target& target) {
  const bool has_wide_tiles = greater(problem.head_dim.qk, problem.head_dim.v) <= 128;
  const bool is_longer = int64_t{problem.max_seqlen_q} * group_of(problem) > kNarrowRows;
  return !has_wide_tiles && is_longer && prefill::can_split_keys(problem, target) ? kNarrowRows : kWideRows;
}

// Beside its longest request, a batch may have too few tokens for the others to need wide tiles.
bool has_only_narrow_steps(const Problem& problem) {
  const int others = problem.q_tokens - (problem.max_seqlen_q < problem.q_tokens ? problem.max_seqlen_q : 0);
  return problem.cu_seqlens_q && !problem.batch_invariant &&
         int64_t{problem.max_seqlen_q} * group_of(problem) > kWideRows &&
         others < int64_t{problem.batch - 1} * (kNarrowRows / group_of(problem) + 1);
}

// Each tile of a request's rows reads its keys anew, so requests of several tiles are better left to the
// prefill kernel. It needs many of them to fill the chip, or else long keys that it can split.
int most_decoded_tokens(const Problem& problem, const Target& target) {
  constexpr int64_t kMostRereadKeys = 1 << 17;
  const int tile_rows = most_tile_rows(problem, target);
  const int64_t rows = int64_t(problem.max_seqlen_q) * group_of(problem);
  const int64_t tile_count = ceil_div<int64_t>(rows, tile_rows) * problem.kv_heads * problem.batch;
  const bool few =
      !problem.batch_invariant && rows <= kMostRows && tile_count <= largest_card(target.sm).multiprocessors;
  const bool long_keys = rows > tile_rows && tile_count * problem.kv_capacity > kMostRereadKeys;
  if (few && !(long_keys && prefill::can_split_keys(problem, target))) return problem.max_seqlen_q;
  return greater((has_only_narrow_steps(problem) ? kNarrowRows : tile_rows) / group_of(problem), 1);
}

// Servers mix prompts and generation in paged calls. Other ragged calls are spared the two further launches.
// Nor do those whose tokens are too many for any request to be short.
bool may_mix(const Problem& problem, int decoded_tokens) {
  const int64_t shortest = problem.q_tokens - int64_t{problem.batch - 1} * problem.max_seqlen_q;
  return problem.cu_seqlens_q && (problem.batch_invariant || (problem.page_table.data && problem.batch > 1 &&
                                                              shortest <= decoded_tokens));
}

// The most rows that could share a tile.
int rows_of(const Problem& problem, int tokens) {
  return (problem.key_blocks.per_query ? 1 : tokens) * group_of(problem);
}

// If it `is_needed`, no prefill kernel could take its place.
const Kernel* choose_kernel(const Problem& problem, Target target, int tokens, bool is_needed) {
  Key key = attention::dispatch_key<Key>(problem);
  if (is_needed) target.backend = Backend::any;
  const bool wide = rows_of(problem, tokens) > kNarrowRows && !problem.batch_invariant;
  key.rows = wide ? kWideRows : kNarrowRows;
  if (const Kernel* kernel = find_kernel(key, target)) return kernel;
  key.rows = wide ? kNarrowRows : kWideRows;
  if (const Kernel* kernel = find_kernel(key, target)) return kernel;
  key.rows = kNarrowRows;
  return is_needed ? &require_kernel(key, target) : nullptr;
}

// Of a request with so many queries.
int most_steps(const Problem& problem, int tokens) {
  if (problem.key_blocks.lists.data) return listed_steps(problem.key_blocks);
  // An invariant call cuts even the longest walk by its own length, so there this must be no estimate.
  const bool keeps_to_window = !problem.batch_invariant && !problem.key_ranges.data;
  const int keys =
      lesser(problem.kv_capacity,
             keeps_to_window ? problem.ring.kept + problem.reach_left() + tokens : attention::kUnbounded);
  return ceil_div(keys, kStepKeys) + (problem.ring.kept > 0);  // kept tokens are a walk of their own
}

int saturating_blocks(const Problem& problem, const Tiles& tiles) {
  constexpr float kBytesInFlight = 4e6;
  const int squads = tiles.threads / 32 / tiles.squad_warps;
  return kBytesInFlight / (squads * kStepKeys * agenda::stored_bytes(problem));
}

struct TileBlocks {
  int count = 0;  // 0: the tiles are laid end to end
  bool is_cluster = false;
};

// Tiles get blocks of their own if all are short, or if the requests are so few that balancing gains little.
TileBlocks tile_blocks(const Problem& problem, int64_t tile_count, int most_rounds, int resident_blocks,
                       int largest_cluster) {
  // A block takes this many rounds in about the time that balancing and combining would add.
  constexpr int kMostShortRounds = 9, kMostWholeRounds = 18, kMostShortTiles = 1 << 16;
  constexpr int kMostUnevenRequests = 4;
  if (problem.batch_invariant) return {lesser(ceil_div(most_rounds, kInvariantRounds), kInvariantParts)};
  const int room = int(resident_blocks / tile_count);
  const int most_whole_rounds = room > 1 ? kFewestPartRounds : kMostWholeRounds;
  if (most_rounds <= most_whole_rounds && tile_count <= kMostShortTiles) return {1};
  if (room == 0) return {};
  const int cluster = lesser(lesser(room, largest_cluster), ceil_div(most_rounds, 2));
  if (most_rounds <= cluster * kMostShortRounds) return {cluster, cluster > 1};
  const bool fills_chip = 10 * room * tile_count >= 9 * resident_blocks;
  const bool is_even_enough =
      problem.batch == 1 || (problem.batch <= kMostUnevenRequests && most_rounds <= room * kMostWholeRounds);
  return {is_even_enough && fills_chip ? lesser(room, ceil_div(most_rounds, kFewestPartRounds + 1)) : 0};
}

// Clusters of three or more blocks reach only 120 of an H100's 132 multiprocessors, and a second wave would
// double the time.
int largest_cluster(const Kernel& kernel, int64_t tile_count, const Target& target) {
  const Tiles& tiles = tiles_of(kernel);
  const int room =
      target.multiprocessors * (tiles.blocks_per_sm + tiles.has_spare_block) * 10 / 11 / tile_count;
  return lesser(kernel.sm == 90 ? greater(room, 2) : attention::kUnbounded,
                driver::largest_cluster(kernel, {0, tiles.threads, tiles.shared_bytes}, target));
}

// All of a small page table, or none of a large one.
int prefetched_lines(const Problem& problem) {
  constexpr int64_t kMostLines = 8192;
  if (!problem.page_table.data) return 0;
  const int64_t entries =
      (problem.batch - 1) * problem.page_table.row_stride + problem.page_size.quotient(problem.kv_capacity);
  const int64_t lines = ceil_div<int64_t>(entries, 32);
  return lines <= kMostLines ? lines : 0;
}

// A dependent launch places blocks as room comes free, and would crowd the first multiprocessors to have
// some. Asking for this much shared memory leaves no room for a further block.
int uncrowded_shared_bytes(const Tiles& tiles) {
  constexpr int kHopperBytes = 228 << 10;
  return greater(tiles.shared_bytes, kHopperBytes / (tiles.blocks_per_sm + 1));
}

}  // namespace

std::optional<Launch> Launch::plan(const Problem& problem, const Target& target) {
  if (problem.batch == 0 || attention::has_sage_scales(problem) || problem.dropout) return std::nullopt;
  const bool is_needed = lists::are_left_to_decode(problem, target);
  const int tokens =
      is_needed ? problem.max_seqlen_q : lesser(most_decoded_tokens(problem, target), problem.max_seqlen_q);
  if (tokens < problem.max_seqlen_q && !may_mix(problem, tokens)) return std::nullopt;
  const Kernel* kernel = choose_kernel(problem, target, tokens, is_needed);
  if (!kernel) return std::nullopt;
  return Launch(problem, target, *kernel, tokens, /*has_company=*/false);
}

Launch::Launch(const Problem& problem, const Target& target, const Kernel& kernel, int decoded_tokens,
               bool has_company)
    : kernel_(&kernel), usual_tokens_(decoded_tokens) {
  const Tiles& tiles = tiles_of(kernel);
  Schedule& schedule = params_.schedule;
  schedule.group = Divisor::of(group_of(problem));
  schedule.tile_rows = Divisor::of(tiles.rows);
  schedule.warps = Divisor::of(tiles.threads / 32);
  schedule.saturating_blocks = saturating_blocks(problem, tiles);
  // With no prefill kernel beside it, it also takes the requests that exceed max_seqlen_q.
  takes_every_request_ = decoded_tokens >= problem.max_seqlen_q;
  schedule.decoded_tokens = takes_every_request_ ? problem.q_tokens : decoded_tokens;
  schedule.expected_tokens = takes_every_request_ ? decoded_tokens : problem.q_tokens;
  const int64_t tiles_per_request =
      int64_t{row_tiles_for<attention::AnyConfig>(problem, schedule, decoded_tokens)} * problem.kv_heads;

  const int most_rounds = schedule.warps.ceiling(greater(most_steps(problem, decoded_tokens), 1));
  const int64_t tile_count = tiles_per_request * problem.batch;
  const int resident_blocks = target.multiprocessors * tiles.blocks_per_sm;
  int64_t blocks = lesser<int64_t>(tile_count * (most_rounds + kTileOverhead), resident_blocks);
  const TileBlocks own = has_company ? TileBlocks{}
                                     : tile_blocks(problem, tile_count, most_rounds, resident_blocks,
                                                   largest_cluster(kernel, tile_count, target));
  if (own.count) {
    blocks = tile_count * own.count;
    require(blocks <= std::numeric_limits<int>::max() / kWideRows, "batch_invariant: a batch of ",
            problem.batch, " is too large; split it", kLimit);
    schedule.blocks_per_tile = Divisor::of(own.count);
    schedule.tiles_per_request = Divisor::of(int(tiles_per_request));
    schedule.is_clustered = own.is_cluster;
  }
  int team = own.count ? 1 : std::gcd(problem.kv_heads, kLargestTeam);
  // The card is divided by whole teams.
  while (team > blocks || (has_company && team > kLargestTeamInCompany * tiles.blocks_per_sm)) team /= 2;
  schedule.team = Divisor::of(team);
  schedule.blocks = int(blocks - blocks % schedule.team.value);
  schedule.team_count = schedule.team.quotient(schedule.blocks);

  // A longer request could not be cut as it would be alone, so under batch_invariant it is a bad one.
  const bool has_longer_requests = !problem.batch_invariant && schedule.decoded_tokens > decoded_tokens;
  params_.partials.rows =
      lesser(rows_of(problem, has_longer_requests ? problem.q_tokens : decoded_tokens), tiles.rows);
  params_.partials.channels = tiles.dim_v;
  params_.partials.opening_slots = own.count ? 0 : schedule.blocks;
  params_.page_table_lines = prefetched_lines(problem);
}

size_t Launch::continued_bytes() const {
  return round_up<size_t>(params_.schedule.blocks * sizeof(Segment), 16);
}

size_t Launch::partial_rows() const {
  return may_split()
             ? size_t(params_.schedule.blocks + params_.partials.opening_slots) * params_.partials.rows
             : 0;
}

size_t Launch::workspace_bytes() const {
  return continued_bytes() + partial_rows() * (params_.partials.channels + 2) * sizeof(float);
}

Params Launch::params_for(const Problem& slice, const Company& company, const Call& call) const {
  Params params = params_;
  params.schedule.allotted_teams = company.teams;
  params.schedule.members = company.members;
  params.own_results = company.own_results;
  params.problem = slice;
  params.problem.unused_rows.is_swept &= takes_every_request_;
  if (slice.batch_invariant && takes_every_request_)
    params.problem.query_limit.lower_to(params.schedule.expected_tokens, Demand::invariant_queries);
  Partials& partials = params.partials;
  partials.continued = static_cast<Segment*>(call.workspace);
  partials.sums = reinterpret_cast<float*>(static_cast<char*>(call.workspace) + continued_bytes());
  partials.totals = partials.sums + partial_rows() * partials.channels;
  return params;
}

void Launch::attend(const Params& params, const Call& call) const {
  const Tiles& tiles = tiles_of(*kernel_);
  driver::Launch launch{unsigned(params.schedule.blocks), tiles.threads, tiles.shared_bytes};
  if (params.schedule.is_clustered) launch.cluster_blocks = params.schedule.blocks_per_tile.value;
  if (call.target.sm == 90 && params.schedule.blocks_per_tile.value == 0) {
    launch.overlaps_previous = true;
    launch.shared_bytes = uncrowded_shared_bytes(tiles);
  }
  driver::launch(*kernel_, launch, &params, call);
}

void Launch::combine(const Params& params, const Call& call) const {
  if (!may_split()) return;
  const unsigned blocks = params.schedule.blocks;
  driver::launch(*kernel_, {blocks, kCombineThreads, 0, "_combine", /*overlaps_previous=*/true}, &params,
                 call);
}

void Launch::run(const Problem& slice, const Call& call, const Company& company) const {
  const Params params = params_for(slice, company, call);
  attend(params, call);
  combine(params, call);
}

}  // namespace attngen::decode
