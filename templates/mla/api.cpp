#include <climits>

#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "mla/checks.h"
#include "mla/shared/packing.h"

namespace attngen::mla {
namespace {

constexpr int kMostSplitTiles = 80;  // with more, no card has room for two teams

const Kernel& schedule_kernel(Target target) {
  target.backend = Backend::any;
  return mla_schedule::require_kernel({}, target);
}

Plan plan_schedule(const ScheduleParams&, const Target& target) {
  return single_launch(schedule_kernel(target));
}

void run_schedule(const ScheduleParams& params, const Call& call) {
  const Kernel& kernel = schedule_kernel(call.target);
  driver::launch(kernel, {1, kernel.tiles.threads, 0}, &params, call);
}

// Packs pay where the rows of at least two requests fit a tile.
bool packs_pay(const Problem& problem, const Kernel& kernel) {
  return problem.claims.data && 2 <= problem.requests && problem.requests <= shared::kMostRequests &&
         2 * problem.most_rows() <= tiles_of(kernel).rows;
}

const Kernel& kernel_for(const Problem& problem, const Target& target) {
  Key key{};
  key.dtype = problem.dtype;
  key.kv_dtype = problem.kv_dtype;
  key.latent_dim = problem.latent_dim;
  key.rope_dim = problem.rope_dim;
  key.shared_prefixes = true;
  const Kernel* packing = problem.claims.data ? find_kernel(key, target) : nullptr;
  key.shared_prefixes = false;
  return packing && packs_pay(problem, *packing) ? *packing : require_kernel(key, target);
}

// The same on every card, since it decides which kernels a call needs.
bool keeps_requests_whole(const Problem& problem, int tiles) {
  return problem.batch_invariant || tiles > kMostSplitTiles || problem.requests == 0;
}

// Where each request can have several teams to itself, none of them loads a second request's queries.
Schedule with_equal_parts(const Schedule& line) {
  const int steps = line.cost - kRequestCost, most_parts = line.teams / line.requests;
  if (most_parts < 2 || steps == 0) return line;
  const int each = greater(ceil_div(steps, most_parts), kShortestStretch), parts = ceil_div(steps, each);
  if (each > line.stretch()) return line;
  return {nullptr, parts * each, line.requests, parts * line.requests, /*deals=*/parts == 1, each};
}

// Sparse requests count as equals, so their schedule needs no memory.
Schedule schedule_for(const Problem& problem, const Kernel& kernel, int tiles, int blocks) {
  const int teams = greater(blocks / tiles, 1);
  Schedule schedule{problem.schedule, 0, problem.requests, teams,
                    /*deals=*/teams == 1 || keeps_requests_whole(problem, tiles)};
  if (!problem.sparse) return schedule;
  schedule.cost = cost_of(KeyCounts{problem.pools[0].room, problem.pools[1].room}.end());
  schedule.deals |=
      problem.requests >= tiles_of(kernel).dealt_requests * teams || schedule.stretch() % schedule.cost == 0;
  return schedule.deals ? schedule : with_equal_parts(schedule);
}

// An entry point that attends.
struct MainLoop {
  const char* suffix;
  int threads, shared_bytes, blocks_per_sm, warp_channels;
};

MainLoop main_loop_for(const Problem& problem, const Tiles& tiles) {
  const int heads = tiles.has_narrow && problem.sparse ? problem.most_rows() : INT_MAX;
  if (heads <= narrow::kRows)
    return {"_narrow", narrow::kThreads, narrow::kSharedBytes, narrow::kBlocksPerSm, narrow::kWarpChannels};
  if (heads <= transposed::kRows) {
    return {"_transposed", transposed::kThreads, transposed::kSharedBytes, transposed::kBlocksPerSm,
            transposed::kWarpChannels};
  }
  return {"", tiles.threads, tiles.shared_bytes, 1, tiles.warp_channels};
}

// The launches of one call, and how they share the workspace.
class Launches {
 public:
  Launches(const Problem& problem, const Target& target)
      : kernel_(kernel_for(problem, target)), loop_(main_loop_for(problem, tiles_of(kernel_))) {
    params_.problem = problem;
    if (tiles_of(kernel_).knows_packs)
      params_.problem.packs = Packs::of(problem.requests, problem.most_rows(), tiles_of(kernel_).rows);
    params_.plain_keys = problem.has_softcap() ? INT_MAX : kStepKeys;
    params_.tiles = ceil_div(problem.most_rows(), tiles_of(kernel_).rows);
    params_.schedule =
        schedule_for(problem, kernel_, params_.tiles, target.multiprocessors * loop_.blocks_per_sm);
    if (has_packs()) params_.schedule.deals = false;
    if (has_packs() ||
        (!problem.sparse && !problem.schedule && !keeps_requests_whole(problem, params_.tiles)))
      scheduler_ = &schedule_kernel(target);
    if (may_split()) size_combining(target);
  }

  Plan plan() const {
    Plan plan;
    plan.workspace_bytes = workspace_bytes();
    if (scheduler_) plan.add(*scheduler_);
    plan.add(kernel_);
    return plan;
  }

  void run(const Call& call) {
    const Problem& problem = params_.problem;
    call.require_workspace(workspace_bytes());
    params_.alarm = call.alarm;
    place_parts(call.workspace);
    describe_cache();
    if (scheduler_) {
      auto* starts = reinterpret_cast<int32_t*>(params_.parts.totals + partial_rows());
      params_.schedule.starts = starts;
      has_packs() ? run_packing(starts, call)
                  : run_schedule({problem.kv_lens, starts, problem.requests}, call);
    }
    const unsigned blocks = params_.schedule.teams * params_.tiles;
    driver::launch(
        kernel_,
        {blocks, loop_.threads, loop_.shared_bytes, loop_.suffix, /*overlaps_previous=*/!!scheduler_},
        &params_, call);
    if (!may_split()) return;
    const unsigned combining = split_candidates() * params_.combiners;
    driver::launch(kernel_,
                   {combining, kCombineThreads,
                    kCombineWarps * params_.parts_at_once * span_part_bytes(value_bytes()), "_combine",
                    /*overlaps_previous=*/true},
                   &params_, call);
  }

 private:
  bool may_split() const { return !params_.schedule.deals; }
  bool has_packs() const { return params_.problem.has_packs(); }
  int value_bytes() const { return tiles_of(kernel_).knows_packs ? 4 : 2; }  // of a part
  // Blocks that would only be idle beside the others are left out.
  void size_combining(const Target& target) {
    const Problem& problem = params_.problem;
    const bool has_many =
        tiles_of(kernel_).knows_packs || params_.schedule.teams / problem.requests > kFewParts;
    const int spans = problem.most_rows() * ceil_div(problem.latent_dim, kSpanChannels);
    const int room = (kCombineBlocksPerSm - has_many) * target.multiprocessors / split_candidates();
    int blocks = ceil_div(spans, kCombineWarps);
    while (2 * blocks <= lesser(room, spans)) blocks *= 2;
    params_.combiners = clamp(room, 1, blocks);
    params_.parts_at_once = (has_many ? kManyParts : kFewParts) * 2 / value_bytes();
  }
  int split_candidates() const {
    return has_packs() ? params_.schedule.requests
                       : lesser(params_.schedule.requests, params_.schedule.teams);
  }
  size_t partial_rows() const {
    const int teams = params_.schedule.teams;
    const int slots = has_packs() ? continuing_slot(params_.problem, teams) : slot_of(teams, false);
    return may_split() ? params_.partial_row(slots, 0) : 0;
  }
  size_t workspace_bytes() const {
    const size_t tables = (scheduler_ ? start_count() : 0) + (has_packs() ? packing_words() : 0);
    return partial_rows() * Parts::row_bytes(params_.problem.latent_dim, value_bytes()) +
           tables * sizeof(int32_t);
  }
  size_t start_count() const { return size_t(params_.problem.requests) + params_.problem.packs.most + 1; }

  void place_parts(void* workspace) {
    Parts& parts = params_.parts;
    parts.outputs = static_cast<char*>(workspace);
    parts.scales =
        reinterpret_cast<float*>(parts.outputs + partial_rows() * params_.problem.latent_dim * value_bytes());
    parts.totals = reinterpret_cast<PartTotal*>(parts.scales + partial_rows() * Parts::kMostShares);
    parts.share_channels = Divisor::of(loop_.warp_channels);
  }

  // The tables of `run_packing` after the starts.
  size_t packing_words() const {
    const Packs& packs = params_.problem.packs;
    return 1 + packs.most * packs.size + params_.problem.requests * (1 + sizeof(Share) / sizeof(int32_t));
  }

  void run_packing(int32_t* starts, const Call& call) {
    const int requests = params_.problem.requests;
    Packs& packs = params_.problem.packs;
    packs.count = starts + start_count();
    packs.members = packs.count + 1;
    int32_t* const leaders = packs.members + packs.most * packs.size;
    packs.shares = reinterpret_cast<Share*>(leaders + requests);
    const PackingParams packing{params_.problem, leaders, starts};
    driver::launch(*scheduler_, {unsigned(requests), scheduler_->tiles.threads, 0, "_test_claims"}, &packing,
                   call);
    driver::launch(*scheduler_, {1, round_up(requests, 32), 0, "_make_packs", /*overlaps_previous=*/true},
                   &packing, call);
  }

  void describe_cache() {
    const Problem& problem = params_.problem;
    const Pool& pool = problem.pools[0];
    params_.tiled = tiles_of(kernel_).uses_tma && !problem.sparse && pool.pages > 0 &&
                    pool.page_size.value % kStepKeys == 0;
    const int channels[] = {problem.latent_dim, problem.rope_dim};
    for (const int part : {kLatent, kRope}) {
      if (!params_.tiled || !channels[part]) continue;
      const Rows& rows = pool.parts[part];
      params_.maps[part] = driver::tensor_map(
          {rows.data,
           3,
           {uint64_t(channels[part]), uint64_t(pool.page_size.value), uint64_t(pool.pages)},
           {uint64_t(rows.token_stride), uint64_t(rows.outer_stride)},
           {64, kStepKeys, 1}});
    }
  }

  const Kernel& kernel_;
  const MainLoop loop_;
  const Kernel* scheduler_ = nullptr;
  Params params_{};
};

bool has_work(const Problem& problem) {
  return problem.requests > 0 ||
         (problem.ragged_tokens > 0 && (problem.clears_out || problem.clears_softmax));
}

Plan plan(const Problem& problem, const Target& target) {
  return has_work(problem) ? Launches(problem, target).plan() : Plan{};
}

void run(const Problem& problem, const Call& call) {
  if (has_work(problem)) Launches(problem, call.target).run(call);
}

}  // namespace
}  // namespace attngen::mla

ATTNGEN_ENTRIES(mla, mla::check, mla::plan, mla::run)
ATTNGEN_ENTRIES(mla_schedule, mla::check_schedule, mla::plan_schedule, mla::run_schedule)
