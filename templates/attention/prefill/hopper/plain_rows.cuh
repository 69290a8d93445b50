// The short way to end a warp's 16 rows, for a tile that needs nothing but its output. Each instruction here
// costs several cycles in which the tensor cores may idle, so the copy engine finds the addresses.
#pragma once

#include "attention/prefill/work.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/tma_store.cuh"
#include "device/softmax.cuh"
#include "device/swizzled_tile.h"

namespace attngen::prefill::hopper {

// False if it has written nothing, and RowWriter must. Lane 0 must wait for the last store's source before
// `staging` is used again.
template <class Config, class Staging, int kSize>
DEVICE bool write_plain_rows(const TensorMap& out, const Work<Config>& work, int first_row,
                             const OnlineSoftmax<Config::kDtype>& softmax, const float (&output)[kSize],
                             Staging& staging) {
  const PlainOutput plain = work.plain;
  const float v_scale = work.tile.v_scale, sums[] = {softmax.sum(0), softmax.sum(1)};
  if (__any_sync(ptx::kAllLanes, first_row + 16 > plain.rows || sums[0] == 0 || sums[1] == 0)) return false;
  const float factors[] = {v_scale * ptx::reciprocal(sums[0]), v_scale * ptx::reciprocal(sums[1])};
  const auto pair = [&](int i) {
    return pack_results<Config::kDtype>(output[i] * factors[i / 2 % 2], output[i + 1] * factors[i / 2 % 2]);
  };
  const uint32_t start = ptx::shared_address(&staging),
                 mine = Staging::offset(ptx::lane() % 16, ptx::lane() / 16);
  UNROLL
  for (int i = 0; i < kSize; i += 8)
    ptx::store_matrices(start + Staging::advance(mine, 0, i / 4),
                        {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)});
  ptx::fence_async_proxy();
  __syncwarp();
  const attention::Query query = work.tile.query(first_row);
  if (ptx::lane() == 0) {
    UNROLL
    for (int slab = 0; slab < ceil_div(Config::kDimV, kSlabChannels); ++slab) {
      ptx::tma_store(out,
                     {Config::first_channel() + slab * kSlabChannels, query.head,
                      plain.first_token + query.token, plain.outer},
                     start + slab * Staging::kSlabBytes);
    }
    ptx::commit_stores();
  }
  return true;
}

}  // namespace attngen::prefill::hopper
