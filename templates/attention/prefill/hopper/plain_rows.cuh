// The short way to end a warp's 16 rows, for a tile whose output has the type of its queries. Each
// instruction here costs several cycles in which the tensor cores may idle, so the copy engine finds the
// addresses.
#pragma once

#include "attention/parts/output.cuh"
#include "attention/prefill/params.h"
#include "attention/prefill/work.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/tma_store.cuh"
#include "device/swizzled_tile.h"

namespace attngen::prefill::hopper {

// Counts the sinks and writes the softmax results. A quad's even lanes do so for its upper row, while the odd
// ones do for the lower.
template <class Config>
DEVICE void end_rows(float (&factors)[2], const Problem& problem, const Tile& tile, int first_row,
                     const OnlineSoftmax<Config::kDtype>& softmax, float to_log2) {
  RowTotal totals[2];
  UNROLL
  for (int half = 0; half < 2; ++half)
    totals[half] =
        softmax.total(half, to_log2, attention::wants_true_maximum<Config>(problem), factors[half]);
  const int mine = ptx::lane() % 2;
  const attention::OutputRow<Config> row(
      problem, tile, tile.query(first_row + fragment::row(ptx::lane(), mine)),
      attention::spoiled_with(tile,
                              {mine ? totals[1].max : totals[0].max, mine ? totals[1].sum : totals[0].sum}),
      ptx::lane() % 4 < 2);
  UNROLL
  for (int half = 0; half < 2; ++half)
    factors[half] *= __shfl_sync(ptx::kAllLanes, row.normalizer(), half, 4);
}

// False if it has written nothing, and RowWriter must. Lane 0 must wait for the last store's source before
// `staging` is used again.
template <class Staging, class Config, int kSize>
DEVICE bool write_plain_rows(const Params& params, const Work<Config>& work, int first_row,
                             const OnlineSoftmax<Config::kDtype>& softmax, float to_log2,
                             const float (&output)[kSize], void* staging) {
  // Where empty rows are common, they are worth an instruction for each pair of channels.
  constexpr bool kTakesEmptyRows = Config::kBias != Option::off;
  const PlainOutput plain = work.plain;
  const float v_scale = work.tile.v_scale, sums[] = {softmax.sum(0), softmax.sum(1)};
  const bool is_empty = sums[0] == 0 || sums[1] == 0;
  if (__any_sync(ptx::kAllLanes, first_row + 16 > plain.rows || (!kTakesEmptyRows && is_empty))) return false;
  float factors[] = {v_scale * ptx::reciprocal(sums[0]), v_scale * ptx::reciprocal(sums[1])};
  if (params.schedule.has_softmax_ends)
    end_rows<Config>(factors, params.problem, work.tile, first_row, softmax, to_log2);
  const auto pair = [&](int i) {
    const int half = i / 2 % 2;
    const uint32_t both =
        pack_results<Config::kDtype>(output[i] * factors[half], output[i + 1] * factors[half]);
    return kTakesEmptyRows && sums[half] == 0 && !isnan(v_scale) ? 0 : both;
  };
  const uint32_t start = ptx::shared_address(staging),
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
      ptx::tma_store(params.out,
                     {Config::first_channel() + slab * kSlabChannels, query.head,
                      plain.first_token + query.token, plain.outer},
                     start + slab * Staging::kSlabBytes);
    }
    ptx::commit_stores();
  }
  return true;
}

}  // namespace attngen::prefill::hopper
