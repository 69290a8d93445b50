// Keeps the new tokens that a later call may need. That is a kernel of its own, since they may take the
// places of those that this call pools.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "pooling/mean.cuh"

namespace attngen::pooling {

// Null, and reported, if its page is bad.
DEVICE char* state_row(const Problem& problem, int sequence, int position) {
  const PageMap& map = problem.state_map;
  const int slot = map.slot_in_row(sequence, position),
            page = map.table.at(sequence, map.page_size.quotient(slot));
  if (map.has_page(page)) return problem.state.at(page, map.page_size.remainder(slot), 0);
  problem.alarm.raise(Demand::state_page_table, sequence, page);
  return nullptr;
}

DEVICE float4 read_quad(const char* row, int channel, Element element) {
  return element == Element::fp32   ? Quad<Element::fp32>::in(row, channel).wide()
         : element == Element::fp16 ? Quad<Element::fp16>::in(row, channel).wide()
                                    : Quad<Element::bf16>::in(row, channel).wide();
}

DEVICE void keep(const Problem& problem) {
  const Sequence sequence = problem.sequence(blockIdx.x / problem.keepers);
  const int earliest_group = problem.ratio.quotient(greater(sequence.end - problem.rewind, 0));
  const int begin = greater(greater(problem.first_position(earliest_group), sequence.begin), 0);
  ptx::wait_for_previous_kernel();
  NO_UNROLL
  for (int i = blockIdx.x % problem.keepers; i < sequence.end - begin; i += problem.keepers) {
    const int position = begin + i, row = sequence.first_row + (position - sequence.begin);
    float4* const kept = reinterpret_cast<float4*>(state_row(problem, sequence.index, position));
    const char* bias = problem.gate_bias.at(0, problem.ratio.remainder(position), 0);
    for (int channel = threadIdx.x * kQuadChannels; kept && channel < problem.width;
         channel += kKeepingThreads * kQuadChannels) {
      kept[channel / kQuadChannels] =
          read_quad(problem.row_of(problem.values, row), channel, problem.element);
      if (!problem.gates.data) continue;
      const float4 gates = read_quad(problem.row_of(problem.gates, row), channel, problem.element);
      kept[(problem.width + channel) / kQuadChannels] =
          problem.gate_bias.data ? plus(gates, read_quad(bias, channel, Element::fp32)) : gates;
    }
  }
}

}  // namespace attngen::pooling
