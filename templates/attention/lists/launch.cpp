#include "attention/lists/launch.h"

#include <climits>

#include "attention/dispatch_key.h"
#include "attention/slices.h"
#include "host/driver.h"

namespace attngen::lists {
namespace {

// Both ways lose track of which key a score belongs to.
bool has_plain_scores(const Problem& problem) {
  return !attention::has_rules_by_key(problem) && !problem.cache_indirection.data &&
         !prefill::key_of(problem).skip_softmax;
}

int tokens_of(const Problem& problem) {
  return problem.q_tokens * (problem.cu_seqlens_q ? 1 : problem.batch);
}

int heads_with_lists(const Problem& problem) {
  return problem.key_blocks.lists.head_stride ? problem.kv_heads : 1;
}

size_t reach_bytes(const Problem& problem) {
  return sizeof(KeySpan) * tokens_of(problem) * heads_with_lists(problem);
}

int result_channels(const Problem& problem) { return round_up(problem.head_dim.v, 32); }

// Of the partial results of one list.
size_t list_bytes(const Problem& problem) {
  return size_t(problem.key_blocks.length) * (problem.heads / problem.kv_heads) *
         (2 * result_channels(problem) + 2 * sizeof(float));
}

}  // namespace

bool are_left_to_decode(const Problem& problem, const Target& target) {
  return problem.key_blocks.lists.data && (problem.key_blocks.per_query || !has_plain_scores(problem) ||
                                           !prefill::find_kernel(prefill::key_of(problem), target));
}

size_t sorted_bytes(const Problem& problem) {
  if (!problem.key_blocks.lists.data) return 0;
  const size_t lists = size_t(problem.batch) * heads_with_lists(problem);
  return round_up<size_t>(reach_bytes(problem) + lists * (problem.key_blocks.length + 1) * sizeof(int32_t),
                          256);
}

void run_sorted(const prefill::Launch& prefill, const Problem& problem, const Call& call) {
  char* const workspace = static_cast<char*>(call.workspace);
  const int heads = heads_with_lists(problem);
  SortParams params{problem, prefill.schedule().decoded_tokens};
  params.problem.alarm = call.alarm;
  params.problem.sorted_lists = {reinterpret_cast<int32_t*>(workspace + reach_bytes(problem)),
                                 reinterpret_cast<int32_t*>(workspace), heads, problem.key_blocks.length + 1};
  driver::launch(prefill.kernel(), {unsigned(problem.batch * heads), kSortThreads, 0, "_sort"}, &params,
                 call);
  Call rest = call;
  rest.workspace = workspace + sorted_bytes(problem);
  rest.workspace_bytes -= sorted_bytes(problem);
  attention::run_slices(prefill, params.problem, rest);
}

std::optional<InvertedLaunch> InvertedLaunch::plan(const Problem& problem, const Target& target) {
  constexpr size_t kMostBytes = 256'000'000;
  constexpr int kMostEntries = 512;  // each is compared with all others
  const attention::KeyBlocks& blocks = problem.key_blocks;
  // A batch-invariant request must not change its kernel with the batch.
  if (!blocks.per_query || !has_plain_scores(problem) || problem.batch_invariant || problem.batch == 0 ||
      blocks.length == 0 || blocks.length > kMostEntries || blocks.size.value > kMostBlockKeys ||
      greater(problem.head_dim.qk, problem.head_dim.v) > kMostChannels || list_bytes(problem) > kMostBytes ||
      int64_t{tokens_of(problem)} * blocks.length > INT_MAX)
    return std::nullopt;
  const Kernel* kernel = query_lists::find_kernel({problem.dtype, problem.kv_dtype}, target);
  if (!kernel) return std::nullopt;
  return InvertedLaunch(problem, *kernel, kMostBytes).within(kMostBytes, problem);
}

std::optional<InvertedLaunch> InvertedLaunch::within(size_t bytes, const Problem& problem) const {
  InvertedLaunch launch = *this;
  while (launch.pays(problem) && launch.workspace_bytes() > bytes)
    launch = {problem, *kernel_, launch.result_bytes_ / 4 * 3};
  return launch.pays(problem) ? std::optional(launch) : std::nullopt;
}

// A window is as long as can be, as its queries share each load of a block.
InvertedLaunch::InvertedLaunch(const Problem& problem, const Kernel& kernel, size_t result_bytes)
    : kernel_(&kernel) {
  const int tokens = tokens_of(problem), lists = greater<size_t>(result_bytes / list_bytes(problem), 1);
  const auto evenly = [](int total, int most) { return ceil_div(total, ceil_div(total, most)); };
  const int window = evenly(tokens, lists), heads = evenly(problem.kv_heads, lists / window);
  inversion_.length = Divisor::of(problem.key_blocks.length);
  inversion_.group = Divisor::of(problem.heads / problem.kv_heads);
  inversion_.tokens = tokens;
  inversion_.window_tokens = Divisor::of(window);
  inversion_.pass_heads = Divisor::of(heads);
  inversion_.window_passes = ceil_div(problem.kv_heads, heads);
  inversion_.channels = result_channels(problem);
  result_bytes_ = list_bytes(problem) * window * heads;

  const size_t passes = size_t(windows()) * inversion_.window_passes;
  const size_t rows = size_t(inversion_.pass_entries()) * inversion_.group.value;
  workspace_.reserve(tallies_, passes);
  workspace_.reserve(owners_, tokens);
  cleared_bytes_ = workspace_.bytes();
  workspace_.reserve(entries_, size_t(problem.kv_heads) * tokens * inversion_.length.value);
  workspace_.reserve(buckets_, passes * inversion_.pass_entries());
  workspace_.reserve(totals_, 2 * rows);
  workspace_.reserve(means_, 2 * rows * inversion_.channels);
}

// For each entry, the decode kernel reads a block for every 16 rows, and this one moves every row three
// times. A small block is also too little work to hide its own load, unless many rows want it.
bool InvertedLaunch::pays(const Problem& problem) const {
  constexpr int kFewestTokens = 128, kKeysWorthARow = 3, kLargeBlock = 64;
  const int group = inversion_.group.value, size = problem.key_blocks.size.value;
  const int tokens = lesser(problem.max_seqlen_q, inversion_.window_tokens.value);
  const int64_t listed_keys = int64_t{tokens} * inversion_.length.value * size;
  return tokens >= kFewestTokens && size * ceil_div(group, 16) >= kKeysWorthARow * group &&
         (size >= kLargeBlock || listed_keys * group >= int64_t{kRoundRows} * problem.kv_capacity);
}

void InvertedLaunch::run(const Problem& problem, const Call& call) const {
  constexpr int kMostTeams = 8, kMostMembers = 16, kNarrowKeys = 64;
  const Tiles& tiles = kernel_->tiles;
  const int teams = lesser(inversion_.window_tokens.ceiling(problem.max_seqlen_q), kMostTeams);
  const int all_teams = problem.batch * problem.kv_heads * teams;
  Params params{attention::for_launch(problem, 0, problem.head_dim.v, call),    inversion_, 0, 0, teams,
                clamp(call.target.multiprocessors / all_teams, 1, kMostMembers)};
  Inversion& inversion = params.inversion;
  inversion.tallies = tallies_.in(call), inversion.owners = owners_.in(call);
  inversion.entries = entries_.in(call), inversion.buckets = buckets_.in(call);
  inversion.totals = totals_.in(call), inversion.means = means_.in(call);
  driver::zero_words(call.workspace, cleared_bytes_ / sizeof(uint32_t), call);
  driver::launch(*kernel_, {unsigned(all_teams * params.members), kSortThreads, 0, "_invert"}, &params, call);

  const driver::Launch attend{unsigned(call.target.multiprocessors * tiles.blocks_per_sm), kThreads,
                              tiles.shared_bytes,
                              problem.key_blocks.size.value > kNarrowKeys ? "" : "_narrow",
                              /*overlaps_previous=*/true};
  const int rows = inversion.pass_heads.value * inversion.window_tokens.value * inversion.group.value;
  const driver::Launch combine{unsigned(ceil_div(rows, kThreads / kRowThreads)), kThreads, 0, "_combine",
                               /*overlaps_previous=*/true};
  for (params.window = 0; params.window < windows(); ++params.window) {
    for (params.first_kv_head = 0; params.first_kv_head < problem.kv_heads;
         params.first_kv_head += inversion.pass_heads.value) {
      driver::launch(*kernel_, attend, &params, call);
      driver::launch(*kernel_, combine, &params, call);
    }
  }
}

}  // namespace attngen::lists
