// Dequantises a range of the batch's tokens.
#pragma once

#include "device/ptx/dependent_launch.cuh"
#include "mla/cache/rows.cuh"
#include "mla/cache/sequence_range.cuh"

namespace attngen::mla_cache {

DEVICE void write_offsets(const LoadProblem& problem) {
  SequenceRange range = SequenceRange::first(problem.kv_lens);
  for (int first = 0; first <= problem.kv_lens.batch;
       first += kWarpLanes, range = range.next(problem.kv_lens)) {
    if (range.sequence <= problem.kv_lens.batch)
      problem.cu_seqlens[range.sequence] = int(clamp<int64_t>(range.begin - problem.start, 0, problem.count));
    if (range.kv_len > problem.page_map.capacity)
      problem.alarm.raise(Demand::kv_lens, range.sequence, range.kv_len);
  }
}

// Leaves no queries to the sequences before the first, and after the last, that has a token among the rows.
DEVICE void narrow_queries(const LoadProblem& problem) {
  const int batch = problem.kv_lens.batch;
  int first_met = 0, end_met = 0;
  SequenceRange range = SequenceRange::first(problem.kv_lens);
  for (int first = 0; first < batch; first += kWarpLanes, range = range.next(problem.kv_lens)) {
    const unsigned met = __ballot_sync(ptx::kAllLanes, range.meets(problem.start, problem.count));
    if (met && !end_met) first_met = first + __ffs(met) - 1;
    if (met) end_met = first + kWarpLanes - __clz(met);
  }
  for (int sequence = ptx::lane(); sequence <= batch; sequence += kWarpLanes)
    problem.narrowed_q[sequence] = end_met ? problem.cu_seqlens_q[clamp(sequence, first_met, end_met)] : 0;
}

// The whole warp calls this, and gets one answer.
DEVICE Slot find_slot(const LoadProblem& problem, int64_t token) {
  SequenceRange range = SequenceRange::first(problem.kv_lens);
  for (int first = 0; first < problem.kv_lens.batch;
       first += kWarpLanes, range = range.next(problem.kv_lens)) {
    if (const unsigned reached = __ballot_sync(ptx::kAllLanes, token < range.end)) {
      const int owner = __ffs(reached) - 1;
      if (ptx::broadcast(range.kv_len, owner) > problem.page_map.capacity) return {Slot::kBadPage};
      const int64_t place = token - __shfl_sync(ptx::kAllLanes, range.begin, owner);
      return problem.page_map.of_token(first + owner, place, problem.alarm);
    }
  }
  return {};
}

template <Dtype kDtype>
DEVICE void load(const LoadProblem& problem) {
  const int64_t index = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpLanes;
  ptx::wait_for_previous_kernel();
  if (index == problem.count) write_offsets(problem);
  if (index == problem.count + int64_t{1} && problem.narrowed_q) narrow_queries(problem);
  if (index >= problem.count) return;
  const float scale = problem.cache.scale_or_one();
  Slot slot = find_slot(problem, problem.start + index);
  if (slot.exists() && !is_positive_and_finite(scale)) {
    if (ptx::lane() == 0) problem.alarm.raise_real(Demand::mla_cache_scale, kEveryRequest, scale);
    slot = {Slot::kBadPage};
  }
  const Row<kDtype> row(problem.cache, slot, scale);
  Chunk* out = reinterpret_cast<Chunk*>(problem.out.at(0, int(index), 0));
  for (int chunk = ptx::lane(); chunk < problem.chunks; chunk += kWarpLanes)
    out[chunk] = slot.exists() ? row.read(chunk) : slot.is_bad() ? nan_chunk<kDtype>() : Chunk{};
}

}  // namespace attngen::mla_cache
