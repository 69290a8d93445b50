// Ragged rows that belong to no request, which get zeros in a result that the caller did not bring.
#pragma once

#include "device/ptx/warp.cuh"
#include "linear/batch.h"

namespace attngen::linear {

// All threads of `blocks` blocks call this, and some warp calls `clear(row)` for each such row.
template <class Clear>
DEVICE void for_rows_of_no_request(const Batch& batch, int block, int blocks, Clear clear) {
  bool descends = false;
  NO_UNROLL
  for (int request = threadIdx.x; request < batch.requests; request += blockDim.x)
    descends |= batch.offsets[request] > batch.offsets[request + 1];
  descends = __syncthreads_or(descends);

  const int64_t warps = blocks * (blockDim.x / 32), warp = (block * blockDim.x + threadIdx.x) / 32;
  const int begin = batch.offsets[0], end = batch.offsets[batch.requests];
  const bool is_orderly = !descends && begin >= 0 && end <= batch.tokens;
  const int held = is_orderly ? end - begin : 0;  // these need no look
  NO_UNROLL
  for (int64_t other = warp; other < batch.tokens - held; other += warps) {
    const int row = int(other < begin ? other : other + held);
    bool is_held = false;
    NO_UNROLL
    for (int request = ptx::lane(); !is_orderly && request < batch.requests; request += 32) {
      const RaggedRows rows = batch.rows_of(request);
      is_held |= rows.first <= row && row - rows.first < rows.count;
    }
    if (!__any_sync(ptx::kAllLanes, is_held)) clear(row);
  }
}

}  // namespace attngen::linear
