// Dequantises a range of the batch's tokens. Each warp sums the lengths for itself, 32 sequences at a time.
#pragma once

#include "mla/cache/rows.cuh"

namespace attngen::mla_cache {

// One lane's sequence, as a range of the tokens of all sequences.
struct SequenceRange {
  int sequence, kv_len;
  int64_t begin, end;

  DEVICE static SequenceRange first(const LoadProblem& problem) { return at(problem, ptx::lane(), 0); }
  DEVICE SequenceRange next(const LoadProblem& problem) const {
    return at(problem, sequence + kWarpLanes, __shfl_sync(ptx::kAllLanes, end, kWarpLanes - 1));
  }

 private:
  DEVICE static SequenceRange at(const LoadProblem& problem, int sequence, int64_t earlier) {
    const int kv_len = sequence < problem.batch ? problem.kv_lens[sequence] : 0;
    const int64_t length = clamp(kv_len, 0, problem.page_map.capacity);
    const int64_t end = earlier + ptx::inclusive_sum(length);
    return {sequence, kv_len, end - length, end};
  }
};

DEVICE void write_offsets(const LoadProblem& problem) {
  SequenceRange range = SequenceRange::first(problem);
  for (int first = 0; first <= problem.batch; first += kWarpLanes, range = range.next(problem)) {
    if (range.sequence <= problem.batch)
      problem.cu_seqlens[range.sequence] = int(clamp<int64_t>(range.begin - problem.start, 0, problem.count));
    if (range.kv_len > problem.page_map.capacity)
      problem.alarm.raise(Demand::kv_lens, range.sequence, range.kv_len);
  }
}

// The whole warp calls this, and gets one answer.
DEVICE Slot find_slot(const LoadProblem& problem, int64_t token) {
  SequenceRange range = SequenceRange::first(problem);
  for (int first = 0; first < problem.batch; first += kWarpLanes, range = range.next(problem)) {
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
  if (index == problem.count) write_offsets(problem);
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
