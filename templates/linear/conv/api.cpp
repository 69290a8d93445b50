// Checks and launches the causal convolution.
#include "device/chunk.h"
#include "generated/arguments/causal_conv.h"
#include "generated/keys.h"
#include "host/driver.h"
#include "linear/conv/problem.h"
#include "linear/read_batch.h"

namespace attngen::linear::conv {
namespace {

// With the inputs before it, a body's segment is a whole number of bursts.
constexpr int segment_of(int bursts) { return bursts * kBurst - kHistory; }
constexpr int kLeastBursts = 2, kMostBursts = 8;
constexpr int kWaves = 4;          // shorter segments repeat more work, but fewer waves leave a long tail
constexpr int kLargest = 1 << 30;  // of sizes, so that the kernel's sums fit an int

Pool pool_of(const Tensor& tensor, int width) {
  require(!tensor || tensor.size(1) >= width - 1, tensor.name(), " must have at least ", width - 1,
          " columns, got ", tensor ? tensor.size(1) : 0);
  if (!tensor) return {};
  const Reals reals = reals_of(tensor);
  if (width == kMostWidth && tensor.size(1) == kHistory && tensor.stride(1) == 1 &&
      tensor.stride(2) == kHistory) {
    const int bytes = tensor.element_bytes();
    Bundles thirds =
        Bundles::of({reals.data, {reals.strides[0], kBundle * bytes, bytes}, reals.dtype}, 2, tensor.size(2));
    thirds.strides[2] = reals.strides[2];
    if (thirds.is_packed) return {thirds, true};
  }
  return {Bundles::of(reals, 2, tensor.size(2)), false};
}

int64_t bodies_of(const Batch& batch, int segment) {
  return int64_t{greater(batch.tokens - 1, 0) / segment} * (batch.offsets.data ? 1 : batch.requests);
}

int64_t blocks_of(const Problem& problem, int segment) {
  return (bodies_of(problem.batch, segment) + problem.batch.requests) * problem.tiles.value;
}

bool has_work(const Problem& problem) {
  return problem.channels && (problem.batch.requests || (problem.batch.clears_out && problem.batch.tokens));
}

bool is_usual(const Problem& problem) {
  const auto is_bf16 = [](const Bundles& tensor) { return tensor.is_absent_or_packed_as(Real::bf16); };
  return problem.width == kMostWidth && !problem.batch.parents.data && problem.weight.is_packed &&
         problem.bias.is_absent_or_packed() && is_bf16(problem.x) && is_bf16(problem.out) &&
         is_bf16(problem.source) && is_bf16(problem.state);
}

Problem check(const declared::CausalConv& in) {
  Problem problem{};
  problem.channels = int(in.size.channels);
  problem.width = int(in.size.width);
  require(kLeastWidth <= problem.width && problem.width <= kMostWidth, "weight must have a width from ",
          kLeastWidth, " to ", kMostWidth, ", got ", problem.width);
  problem.state = pool_of(in.state, problem.width);
  problem.source = in.initial_state ? pool_of(in.initial_state, problem.width) : problem.state;
  problem.columns = in.state ? in.state.size(1) : 0;
  problem.batch = batch_of(in);
  problem.x = Bundles::of(reals_of(in.x, bool(in.cu_seqlens)), 2, problem.channels);
  problem.out = Bundles::of(reals_of(in.out, bool(in.cu_seqlens)), 2, problem.channels);
  problem.weight = Bundles::of(reals_of(in.weight), 1, problem.width);
  problem.bias = Bundles::of(reals_of(in.bias), 0, problem.channels);
  problem.keeps_drafts = in.keeps_drafts || (in.accepted && !in.draft_slots);
  problem.skips_activation = in.skips_activation;
  problem.is_usual = is_usual(problem);

  problem.tiles = Divisor::of(greater(problem.channels - 1, 0) / kTileChannels + 1);
  require(greater(problem.channels, problem.batch.tokens) <= kLargest &&
              blocks_of(problem, segment_of(kLeastBursts)) <= kLargest,
          "x is too large for one launch", kLimit);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(causal_conv::Key{}, target), has_work(problem));
}

int segment_for(const Problem& problem, const Target& target) {
  // Any token of a tree may need the initial state, which only a head may read.
  if (problem.batch.parents.data) return greater(problem.batch.tokens, 1);
  int bursts = kMostBursts;
  while (bursts > kLeastBursts && bodies_of(problem.batch, segment_of(bursts)) * problem.tiles.value <
                                      kWaves * kBlocksPerSm * target.multiprocessors)
    bursts /= 2;
  return segment_of(bursts);
}

void launch(const Problem& checked, const Call& call) {
  const Kernel& kernel = require_kernel(causal_conv::Key{}, call.target);
  if (!has_work(checked)) return;
  Problem problem = checked;
  const Batch& batch = problem.batch;
  const int segment = segment_for(problem, call.target);
  problem.segment = Divisor::of(segment);
  problem.bodies_of_each = Divisor::of(greater((batch.tokens - 1) / segment, 1));
  problem.bodies = int(bodies_of(batch, segment));
  problem.convolving_blocks = int(blocks_of(problem, segment));
  if (batch.clears_out)
    problem.clearing_blocks =
        lesser(ceil_div(batch.tokens, kThreads / kWarpLanes), call.target.multiprocessors);
  problem.alarm = call.alarm;
  driver::launch(kernel,
                 {unsigned(problem.convolving_blocks + problem.clearing_blocks), kThreads, 0, "",
                  /*overlaps_previous=*/true},
                 &problem, call);
}

}  // namespace
}  // namespace attngen::linear::conv

ATTNGEN_ENTRIES(causal_conv, linear::conv::check, linear::conv::plan, linear::conv::launch)
