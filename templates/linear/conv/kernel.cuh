// The causal convolution. problem.h says how its work is shared.
#pragma once

#include "linear/conv/strand.cuh"
#include "linear/unused_rows.cuh"

namespace attngen::linear::conv {

// The last request that holds a ragged row, or -1. The whole block calls this.
DEVICE int owner_of(const Batch& batch, int row) {
  __shared__ int found_by_warp[kThreads / kWarpLanes];
  int found = -1;
  NO_UNROLL
  for (int request = threadIdx.x; request < batch.requests; request += kThreads) {
    const int64_t begin = batch.offsets.at(request), end = batch.offsets.at(request + 1);
    if (row < begin || row >= end) continue;
    const RaggedRows rows = batch.rows_of(request);
    if (rows.first <= row && row - rows.first < rows.count) found = request;
  }
  found = __reduce_max_sync(ptx::kAllLanes, found);
  if (ptx::lane() == 0) found_by_warp[threadIdx.x / kWarpLanes] = found;
  __syncthreads();
  UNROLL
  for (const int other : found_by_warp) found = greater(found, other);
  return found;
}

DEVICE void clear_unused_rows(const Problem& problem, int block) {
  for_rows_of_no_request(problem.batch, block, problem.clearing_blocks, [&](int row) {
    NO_UNROLL
    for (int channel = ptx::lane() * kBundle; channel < problem.channels; channel += kWarpLanes * kBundle) {
      char* address = problem.out.address(0, row, channel);
      Bundle::all(0).store(problem.out, address, leading_elements(problem.channels - channel));
    }
  });
}

// The first segment of a request to start at or after the row `anchor`, or its head if that is 0.
DEVICE void convolve(const Problem& problem, int index, int anchor, int channel, unsigned present) {
  const bool is_head = anchor == 0;
  const int segment = problem.segment.value;
  const FetchedFilter fetched(problem, channel, present);
  const Strand strand(problem, index, channel, present);
  const Request& request = strand.request();
  const int begin = is_head ? 0 : problem.segment.ceiling(anchor - request.first) * segment;
  if (!is_head && (begin == 0 || begin >= request.rows)) return;
  const int last_row = begin + lesser(segment, request.rows - begin), end = lesser(last_row, request.length);

  const bool takes_bursts = problem.x.is_packed && problem.out.is_packed && !problem.batch.parents.data;
  const int first_input = is_head ? 0 : begin - kHistory;
  const Burst burst = strand.fetch_burst(first_input, takes_bursts ? end : 0);
  Window initial = Window::all(0);
  if (is_head) {
    initial = strand.initial_state();
    strand.store_states(initial);
  }
  const Filter filter = fetched.converted(problem);
  if (takes_bursts) {
    strand.convolve_bursts(filter, initial, burst, first_input, begin, end);
  } else {
    strand.convolve_singly(filter, initial, begin, end);
  }
  strand.fill(greater(begin, end), last_row);
}

// A decode step is mostly tests of formats, unless these are constants.
DEVICE Problem assumed_usual(Problem problem) {
  problem.width = kMostWidth;
  problem.batch.parents.data = nullptr;
  problem.weight.is_packed = problem.bias.is_packed = true;
  problem.x.assume_packed_as(Real::bf16, 2);
  problem.out.assume_packed_as(Real::bf16, 2);
  problem.source.is_packed = problem.state.is_packed = true;
  problem.source.dtype = problem.state.dtype = Real::bf16;
  return problem;
}

DEVICE void run(const Problem& problem) {
  const int block = blockIdx.x;
  if (block >= problem.convolving_blocks)
    return clear_unused_rows(problem, block - problem.convolving_blocks);
  const int item = problem.tiles.quotient(block), segment = problem.segment.value;
  const int channel = (block - item * problem.tiles.value) * kTileChannels + threadIdx.x * kBundle;

  // Ragged anchors lie a segment apart, so each segment but a head has one, which is a row of its own
  // request.
  const bool is_head = item >= problem.bodies;
  int index = item - problem.bodies, anchor = 0;
  if (!is_head && problem.batch.offsets.data) {
    anchor = (item + 1) * segment;
    index = owner_of(problem.batch, anchor);
  } else if (!is_head) {
    index = problem.bodies_of_each.quotient(item);
    anchor = (item - index * problem.bodies_of_each.value + 1) * segment;
  }
  if (index < 0 || channel >= problem.channels) return;

  if (problem.is_usual)
    return convolve(assumed_usual(problem), index, anchor, channel, leading_elements(kBundle));
  convolve(problem, index, anchor, channel, leading_elements(problem.channels - channel));
}

}  // namespace attngen::linear::conv
