// Pools the groups that a call completes. The first `batch` blocks each take a sequence's first group, which
// may have started in an earlier call. Any other group has `ratio` new tokens, so the number of just one of
// its rows is a multiple of `ratio`, and there is a block for each such row.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/shared.cuh"
#include "device/ragged_search.cuh"
#include "pooling/finish.cuh"
#include "pooling/state.cuh"

namespace attngen::pooling {

// The first crew needs no place for its means, so the row takes that.
union Storage {
  DEVICE Storage() {}

  QuadMean means[kMostThreads];
  float4 quads[kMostDim / kQuadChannels];
  Channels chunks[kMostDim / Channels::kCount];
};

struct Group {
  Sequence sequence;
  int index;  // -1 if the block has none
};

// The whole block calls this.
DEVICE void report_if_bad(const Problem& problem, int sequence) {
  const RaggedRows own = problem.rows_of(sequence);
  const int kv_len = problem.kv_lens[sequence], chunks = problem.dim / Channels::kCount;
  const Demand fault = problem.fault_of(own, kv_len);
  if (fault == Demand::met) return;
  if (threadIdx.x == 0) problem.alarm.raise(fault, sequence, own.is_bad ? own.bad_offset : kv_len);
  const Channels nans{{NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN}};
  NO_UNROLL
  for (int row = own.first; problem.out.data && row < own.first + own.count; ++row) {
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x)
      store_chunk(problem.row_of(problem.out, row), chunk, nans, problem.element);
  }
}

DEVICE int sequence_of(const Problem& problem, int row) {
  return problem.cu_seqlens ? owner_of(problem.cu_seqlens, problem.batch, problem.rows, row)
                            : problem.tokens.quotient(row);
}

DEVICE Group find_group(const Problem& problem) {
  const bool takes_first = blockIdx.x < problem.batch;
  const int row = takes_first ? 0 : (blockIdx.x - problem.batch) * problem.ratio.value;
  const Sequence sequence = problem.sequence(takes_first ? blockIdx.x : sequence_of(problem, row));
  const int first = problem.ratio.quotient(greater(sequence.begin, 0)),
            end = problem.ratio.quotient(sequence.end);
  if (takes_first) return {sequence, first < end ? first : -1};
  const int token = row - sequence.first_row;
  if (token < 0 || token >= sequence.end - sequence.begin) return {sequence, -1};
  const int group = problem.ratio.quotient(greater(sequence.begin + token, 0));
  return {sequence, first < group && group < end ? group : -1};
}

// Whether the state has a page for each position from `begin` to the sequence's new tokens. The whole block
// calls this.
DEVICE bool has_state(const Problem& problem, const Sequence& sequence, int begin) {
  if (begin >= sequence.begin) return true;
  bool lacks_page = false;
  for (int i = threadIdx.x; i < sequence.begin - begin; i += blockDim.x)
    lacks_page |= !state_row(problem, sequence.index, begin + i);
  return !__syncthreads_or(lacks_page);
}

// Of this thread's channels, over its crew's entries.
DEVICE QuadMean mean_of(const Problem& problem, const Group& group, int crew, int channel) {
  const Sequence& sequence = group.sequence;
  const int start = problem.first_position(group.index), own_start = group.index * problem.ratio.value;
  const int begin = greater(start + lesser(crew * problem.crew_entries, problem.entries()), 0);
  const int end = start + lesser((crew + 1) * problem.crew_entries, problem.entries());
  const auto channel_at = [&](int position) {
    return channel + (problem.overlap && position >= own_start) * problem.dim;
  };
  const bool has_gates = problem.gates.data, has_bias = problem.gate_bias.data;

  QuadMean mean;
  take_tokens<Element::fp32>(mean, begin, lesser(end, sequence.begin), has_gates, false, [&](int position) {
    const Slot slot = problem.state_map.of_token(sequence.index, position);
    const char* row = problem.state.at(slot.page, slot.offset, 0);
    return Entry{row, row + problem.width * sizeof(float), nullptr, channel_at(position)};
  });
  const int outer = problem.tokens.quotient(sequence.first_row);
  const int first_token = problem.tokens.remainder(sequence.first_row);
  const char *values = problem.values.at(outer, 0, 0), *gates = problem.gates.at(outer, 0, 0);
  const auto new_token = [&](int position) {
    const int token = first_token + (position - sequence.begin);
    return Entry{values + token * problem.values.token_stride, gates + token * problem.gates.token_stride,
                 problem.gate_bias.at(0, problem.ratio.remainder(position), 0), channel_at(position)};
  };
  const int first_new = greater(begin, sequence.begin);
  if (problem.element == Element::fp32) {
    take_tokens<Element::fp32>(mean, first_new, end, has_gates, has_bias, new_token);
  } else if (problem.element == Element::fp16) {
    take_tokens<Element::fp16>(mean, first_new, end, has_gates, has_bias, new_token);
  } else {
    take_tokens<Element::bf16>(mean, first_new, end, has_gates, has_bias, new_token);
  }
  return mean;
}

DEVICE void pool(const Problem& problem) {
  Storage& storage = ptx::shared_storage<Storage>();
  ptx::let_next_kernel_start();
  if (blockIdx.x < problem.batch) report_if_bad(problem, blockIdx.x);
  const Group group = find_group(problem);
  if (group.index < 0) return;
  const Sequence& sequence = group.sequence;
  const bool is_whole = has_state(problem, sequence, greater(problem.first_position(group.index), 0));
  const int last_row = sequence.first_row + ((group.index + 1) * problem.ratio.value - 1 - sequence.begin);

  const int crew = problem.crew.quotient(threadIdx.x), quad = problem.crew.remainder(threadIdx.x);
  QuadMean mean;  // of no entry, it is NaN
  if (is_whole && crew < problem.crews) mean = mean_of(problem, group, crew, quad * kQuadChannels);
  if (problem.crews > 1) {
    if (crew > 0) storage.means[threadIdx.x] = mean;
    __syncthreads();
  }
  if (crew == 0) {
    for (int other = 1; other < problem.crews; ++other)
      mean.join(storage.means[other * problem.crew.value + quad]);
    storage.quads[quad] = mean.result();
  }
  __syncthreads();
  if (threadIdx.x >= kWarpLanes) return;
  const Slot slot =
      is_whole ? problem.cache.page_map.of_token(sequence.index, group.index, problem.alarm) : Slot{};
  finish(problem, group.index, slot, storage.chunks,
         problem.out.data ? problem.row_of(problem.out, last_row) : nullptr);
}

}  // namespace attngen::pooling
