// Checks and launches the gated norm.
#include "device/chunk.h"
#include "generated/arguments/gated_norm.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "linear/norm/problem.h"
#include "linear/read_batch.h"

namespace attngen::linear::norm {
namespace {

constexpr int kSharedBlockThreads = 128;  // of a block whose teams are within a warp
constexpr int kLargest = 1 << 30;         // of counts, so that the kernel's sums fit an int

Bundles rows_of(const Tensor& tensor, const Tensor& x, int group_size) {
  if (!tensor) return {};
  require(tensor.ndim() == x.ndim(), tensor.name(), " must have ", x.ndim(), " axes like x, got ",
          tensor.ndim());
  Reals reals{tensor.data(), {}, real_of(tensor)};
  for (int axis = -x.ndim(); axis < 0; ++axis) reals.strides[4 + axis] = tensor.byte_stride(axis);
  return Bundles::of(reals, 3, group_size);
}

int team_for(int group_size) {
  const int needed = ceil_div(group_size, kHeld * kBundle);
  int team = 1;
  while (team < needed && team < kWarpLanes) team *= 2;
  return round_up(needed, team);
}

Problem check(const declared::GatedNorm& in) {
  const Tensor& x = in.x;
  const int channels = x.size(-1), group_size = in.group_size ? in.group_size : greater(channels, 1);
  Problem problem{};
  problem.x = rows_of(x, x, group_size);
  problem.gate = rows_of(in.gate, x, group_size);
  problem.out = rows_of(in.out, x, group_size);
  problem.weight = Bundles::of(reals_of(in.weight), 0, group_size);
  require(channels % group_size == 0, "group_size must divide the ", channels, " channels, got ", group_size);
  require(group_size <= kLargestGroup, "group_size, which is by default the last size of x, must be at most ",
          kLargestGroup, ", got ", group_size, kLimit);
  if (x.empty()) return problem;

  int64_t groups = channels / group_size;  // out is writable, so an int64 counts its elements
  for (int axis = 0; axis < x.ndim() - 1; ++axis) groups *= x.size(axis);
  require(groups <= kLargest && channels <= kLargest, "x is too large for one launch", kLimit);
  problem.groups = int(groups);
  problem.group_size = group_size;
  problem.groups_of_row = Divisor::of(channels / group_size);
  problem.inner_rows = Divisor::of(x.size(-2));
  problem.middle_rows = Divisor::of(x.ndim() > 2 ? x.size(-3) : 1);
  problem.team = Divisor::of(team_for(group_size));
  problem.teams_of_block = problem.team.value > kWarpLanes ? 1 : kSharedBlockThreads / problem.team.value;
  problem.eps = in.eps;
  problem.inverse_size = 1.f / float(group_size);
  problem.gates_first = in.gates_first;
  problem.uses_sigmoid = in.uses_sigmoid;
  problem.is_uniform = problem.x.is_packed && problem.out.is_packed && problem.weight.is_absent_or_packed() &&
                       problem.gate.is_absent_or_packed_as(problem.x.dtype);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(gated_norm::Key{}, target), problem.groups > 0);
}

void launch(const Problem& problem, const Call& call) {
  const Kernel& kernel = require_kernel(gated_norm::Key{}, call.target);
  if (!problem.groups) return;
  const unsigned blocks = ceil_div(problem.groups, problem.teams_of_block);
  driver::launch(kernel,
                 {blocks, problem.teams_of_block * problem.team.value, 0, "", /*overlaps_previous=*/true},
                 &problem, call);
}

}  // namespace
}  // namespace attngen::linear::norm

ATTNGEN_ENTRIES(gated_norm, linear::norm::check, linear::norm::plan, linear::norm::launch)
