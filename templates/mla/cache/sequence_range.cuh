// The batch's sequences, laid end to end. Each warp sums their lengths for itself, 32 sequences at a time.
#pragma once

#include "device/ptx/warp.cuh"
#include "mla/cache/problem.h"

namespace attngen::mla_cache {

// One lane's sequence, as a range of the tokens of all sequences.
struct SequenceRange {
  int sequence, kv_len;
  int64_t begin, end;

  DEVICE static SequenceRange first(const Lengths& lengths) { return at(lengths, ptx::lane(), 0); }
  DEVICE SequenceRange next(const Lengths& lengths) const {
    return at(lengths, sequence + kWarpLanes, __shfl_sync(ptx::kAllLanes, end, kWarpLanes - 1));
  }

  DEVICE bool meets(int64_t start, int count) const {
    return greater(begin, start) < lesser(end, start + count);
  }

 private:
  DEVICE static SequenceRange at(const Lengths& lengths, int sequence, int64_t earlier) {
    const int kv_len = sequence < lengths.batch ? lengths.values[sequence] : 0;
    const int64_t length = clamp(kv_len, 0, lengths.most);
    const int64_t end = earlier + ptx::inclusive_sum(length);
    return {sequence, kv_len, end - length, end};
  }
};

}  // namespace attngen::mla_cache
