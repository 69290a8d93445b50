// Keeps the new tokens that a later call may need. They may take the places of those that this call pools. So
// a step's few are written by the block that has read the state, and a prompt's by a kernel of their own.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "pooling/mean.cuh"

namespace attngen::pooling {

// Null, and reported, if its page is bad.
DEVICE char* state_row(const Problem& problem, int sequence, int position) {
  const Slot slot = problem.state_slot(sequence, position);
  if (problem.state_map.has_page(slot.page)) return problem.state.at(slot.page, slot.offset, 0);
  problem.alarm.raise(Demand::state_page_table, sequence, slot.page);
  return nullptr;
}

DEVICE void keep_token(const Problem& problem, const Sequence& sequence, int position) {
  const int row = sequence.first_row + (position - sequence.begin);
  NO_UNROLL
  for (int channel = threadIdx.x * kQuadChannels; channel < problem.width;
       channel += blockDim.x * kQuadChannels) {
    const uint4 values = read_quad(problem.row_of(problem.values, row), channel, problem.element);
    const uint4 gates = problem.gates.data
                            ? read_quad(problem.row_of(problem.gates, row), channel, problem.element)
                            : uint4{};
    const float4 bias = read_bias(problem, problem.ratio.remainder(position), channel);
    float4* const kept = reinterpret_cast<float4*>(state_row(problem, sequence.index, position));
    if (!kept) return;
    kept[channel / kQuadChannels] = widen(values, problem.element);
    if (problem.gates.data)
      kept[(problem.width + channel) / kQuadChannels] = plus(widen(gates, problem.element), bias);
  }
}

// Each of the `blocks` takes some of the tokens.
DEVICE void keep(const Problem& problem, const Sequence& sequence, int block, int blocks) {
  const int earliest_group = problem.ratio.quotient(greater(sequence.end - problem.rewind, 0));
  const int begin = greater(greater(problem.first_position(earliest_group), sequence.begin), 0);
  NO_UNROLL
  for (int i = block; i < sequence.end - begin; i += blocks) keep_token(problem, sequence, begin + i);
}

DEVICE void keep_prompt(const Problem& problem) {
  const Sequence sequence = problem.sequence(problem.keepers.quotient(blockIdx.x));
  if (sequence.begin > 0) ptx::wait_for_previous_kernel();  // which may read the state
  keep(problem, sequence, problem.keepers.remainder(blockIdx.x), problem.keepers.value);
  if (blockIdx.x == 0) ptx::wait_for_previous_kernel();  // so that the call ends with this kernel
}

}  // namespace attngen::pooling
