// Launches the indexer's logits and their schedule.
#include <numeric>

#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "indexer/logits/checks.h"

namespace attngen::indexer {
namespace {

constexpr int kLeastBlockKeys = 4 * kStepKeys;  // fewer are not worth loading a tile's queries for

// Even without columns, there may be bad values to report.
bool has_queries(const Problem& problem) { return problem.queries.rows > 0; }

int blocks_for_packed_keys(const Problem& problem, const Target& target) {
  const int64_t tiles = ceil_div(problem.queries.rows, kPanels * problem.panel_rows());
  return int(clamp<int64_t>(tiles * ceil_div(problem.columns, kLeastBlockKeys), 1, target.multiprocessors));
}

void describe_keys(Params& params) {
  const Problem& problem = params.problem;
  const Rows& keys = problem.k.values;
  const uint64_t pages = problem.is_paged() ? problem.page_map.pages : 1;
  const uint64_t page_size = problem.is_paged() ? problem.page_map.page_size.value : problem.key_count;
  const uint64_t page_stride = keys.outer_stride, row_bytes = bytes_of(problem.format, problem.dim);
  const uint32_t box_keys = params.box_keys, box_bytes = bytes_of(problem.format, kUsualChannels);
  const int swizzle_bytes = problem.format == IndexFormat::fp8 ? 128 : 0;
  params.keys = driver::tensor_map({keys.data,
                                    3,
                                    {row_bytes, page_size, pages},
                                    {uint64_t(keys.token_stride), page_stride},
                                    {box_bytes, box_keys, 1},
                                    1,
                                    swizzle_bytes});
  params.scales = driver::tensor_map(
      {problem.k.scales.data, 2, {page_size, pages}, {page_stride}, {box_keys, 1}, kScaleBytes, 0});
}

// The kernel for small calls takes one panel of queries a sequence, and steps that lie within a page.
int blocks_each_if_small(const Params& params, const Kernel& kernel, int blocks) {
  const Problem& problem = params.problem;
  const Sequences& queries = problem.queries;
  const bool is_served = kernel.backend == Backend::hopper && problem.format == IndexFormat::fp8 &&
                         problem.dim <= kUsualChannels && problem.is_paged() &&
                         params.box_keys == kStepKeys && !queries.indices &&
                         queries.next_n.value <= problem.panel_rows();
  return is_served ? small::blocks_each(queries.next_n.quotient(queries.rows), problem.key_count, blocks) : 0;
}

// A row has several blocks only where the card would otherwise not be full for a few waves.
void launch_listed(Params& params, const Kernel& kernel, const Call& call) {
  constexpr int kWaves = 4;
  const int rows = params.problem.queries.rows,
            wanted = kWaves * listed::kBlocksPerSm * call.target.multiprocessors;
  const int parts = greater(ceil_div(params.problem.columns, listed::kBlockColumns), 1);
  params.blocks_each = Divisor::of(ceil_div(parts, ceil_div(parts, ceil_div(wanted, rows))));
  driver::launch(
      kernel, {unsigned(rows * params.blocks_each.value), listed::kThreads, listed::kSharedBytes, "_listed"},
      &params, call);
}

Plan plan_logits(const CheckedLogits& checked, const Target& target) {
  return single_launch(require_kernel(Key{checked.problem.format}, target), has_queries(checked.problem));
}

void launch_logits(const CheckedLogits& checked, const Call& call) {
  const Problem& problem = checked.problem;
  const Kernel& kernel = require_kernel(Key{problem.format}, call.target);
  if (!has_queries(problem)) return;
  Params params{{}, {}, problem, std::gcd(problem.page_map.page_size.value, kStepKeys), {}};
  params.problem.alarm = call.alarm;
  if (problem.has_lists()) return launch_listed(params, kernel, call);
  const bool has_keys = problem.key_count > 0 && !problem.is_cache_empty;
  if (tiles_of(kernel).uses_tma && has_keys) describe_keys(params);
  if (const int each = has_keys ? blocks_each_if_small(params, kernel, checked.blocks) : 0) {
    params.blocks_each = Divisor::of(each);
    const unsigned blocks = each * problem.queries.next_n.quotient(problem.queries.rows);
    return driver::launch(kernel, {blocks, small::kThreads, small::kSharedBytes, "_small"}, &params, call);
  }
  const unsigned blocks = problem.is_paged() ? checked.blocks : blocks_for_packed_keys(problem, call.target);
  driver::launch(
      kernel,
      {blocks, kernel.tiles.threads, kernel.tiles.shared_bytes, problem.dim == kWideChannels ? "_wide" : ""},
      &params, call);
}

// Every kernel of the family has the same second entry point.
const Kernel& schedule_kernel(const Target& target) {
  const Kernel* fp8 = find_kernel(Key{IndexFormat::fp8}, target);
  const Kernel* any = fp8 ? fp8 : find_kernel(Key{IndexFormat::fp4}, target);
  return any ? *any : require_kernel(Key{IndexFormat::fp8}, target);
}

Plan plan_schedule(const ScheduleProblem&, const Target& target) {
  return single_launch(schedule_kernel(target));
}

void launch_schedule(const ScheduleProblem& problem, const Call& call) {
  driver::launch(schedule_kernel(call.target), {1, kScheduleThreads, sizeof(ScheduleStorage), "_schedule"},
                 &problem, call);
}

}  // namespace
}  // namespace attngen::indexer

ATTNGEN_ENTRIES(indexer_logits, indexer::check_logits, indexer::plan_logits, indexer::launch_logits)
ATTNGEN_ENTRIES(indexer_schedule, indexer::check_schedule, indexer::plan_schedule, indexer::launch_schedule)
