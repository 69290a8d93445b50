// Attends the tiles that short sequences share, on mma.sync. A block's warps never wait for each other.
#pragma once

#include "attention/parts/gather.cuh"
#include "attention/parts/warp_rows.cuh"
#include "attention/prefill/config.cuh"
#include "attention/prefill/inspection.cuh"
#include "attention/prefill/row_writer.cuh"
#include "attention/prefill/sharing/plan.h"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::prefill::sharing {

template <class Spec>
struct BandConfig : PortableConfig<Spec> {
  static constexpr int kRows = band_rows(Spec::dim_qk), kKeys = kRows;
  static constexpr bool kSplitsKeys = false;
};

template <class Config>
struct Buffers {
  using Buffer = SwizzledTile<Config::kRows, Config::kDimQk>;
  Buffer q, k, v;
  Tile band;
  attention::Sequence sequences[kWarps];  // of the tile, each for one lane
};

template <class Config>
DEVICE Tile band_of(const Params& params, const attention::Sequence& sequence, int kv_head, int first_row) {
  const Divisor group = params.plan.group;
  Tile band{sequence, kv_head, kv_head * group.value, first_row, group};
  band.keys = attention::walk_keys<Config>(params.problem, band.sequence, band.query(0).token,
                                           band.query(Config::kRows - 1).token + 1, Config::kKeys);
  band.read_scales<Config>(params.problem);
  return band;
}

template <class Config>
DEVICE void attend(const Problem& problem, Buffers<Config>& buffers) {
  const Tile& band = buffers.band;
  using attention::KvGather, attention::Side;
  using Buffer = typename Buffers<Config>::Buffer;
  constexpr int kBands = Config::kRows / 16;
  const KvGather<Config, Side::keys, Buffer, Config::kKeys> keys(problem, buffers.k, 0);
  const KvGather<Config, Side::values, Buffer, Config::kKeys> values(problem, buffers.v, 0);
  const auto span = [&](int step) { return band.keys.span(step, Config::kKeys); };
  const auto request = [&](const auto& gather, int step) {
    __syncwarp();
    if (step < band.keys.steps)
      gather.start(attention::locate_key<Config>(problem, band.sequence, span(step), ptx::lane()),
                   band.kv_head);
    ptx::commit_copies();
  };
  const auto await_earlier = [] { ptx::wait_for_copies<1>(), __syncwarp(); };

  attention::QueryGather<Config, Buffer, Config::kRows>(buffers.q, 0).start(problem, band);
  request(keys, 0), request(values, 0);
  attention::WarpRows<Config, kBands, Config::kKeys> rows(problem, band, 0);
  NO_UNROLL
  for (int step = 0; step < band.keys.steps; ++step) {
    // S = Q Kᵀ
    await_earlier();
    rows.multiply_keys(buffers.q, buffers.k);
    request(keys, step + 1);

    // P = softmax(S), and O += P V
    rows.apply_rules([&] { return span(step); }, band.keys.needs_mask(step));
    rows.take_softmax();
    await_earlier();
    rows.multiply_values(buffers.v);
    request(values, step + 1);
  }
  UNROLL
  for (int i = 0; i < 2 * kBands; ++i) {
    if (8 * i >= band.live_rows(Config::kRows)) break;
    RowWriter<Config>(problem, band, i / 2 * 16, i % 2, rows.softmax(i / 2), rows.to_log2())
        .write(rows.output(i / 2), ShuffleTranspose{});
  }
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(kWarps * sizeof(Buffers<Config>) <= kSharedBytes && Config::kDimQk == Config::kDimV);
  const auto& [problem, plan] = params;
  const int warp = threadIdx.x / 32;
  auto& buffers = (&ptx::shared_storage<Buffers<Config>>())[warp];
  NO_UNROLL
  for (int tile = blockIdx.x; tile < plan.tiles; tile += gridDim.x) {
    // Each lane finds one sequence, and counts its bands.
    const int first = plan.kv_heads.quotient(tile) * plan.sequences, mine = first + ptx::lane();
    int tokens = 0;
    if (mine < lesser(first + plan.sequences, problem.batch)) {
      attention::Sequence sequence;
      if (!attention::find_usual_sequence(problem, mine, sequence))
        sequence = attention::sequence_at(problem, mine);
      buffers.sequences[ptx::lane()] = sequence;
      tokens = sequence.q_rows;
    }
    const int bands = tokens <= plan.most_tokens ? ceil_div(tokens * plan.group.value, Config::kRows) : 0;
    const int end = ptx::inclusive_sum(bands);
    // The warps take turns to go first, so that the odd bands are spread over them.
    NO_UNROLL
    for (int band = (warp + tile / gridDim.x) % kWarps; band < ptx::broadcast(end, 31); band += kWarps) {
      __syncwarp();
      if (const int index = band - (end - bands); 0 <= index && index < bands)
        buffers.band = band_of<Config>(params, buffers.sequences[ptx::lane()], plan.kv_heads.remainder(tile),
                                       index * Config::kRows);
      __syncwarp();
      attend(problem, buffers);
    }
  }
  if (plan.takes_every_request) {
    if (warp == kWarps - 1) inspect_batch<Config>(problem);
  } else if (blockIdx.x == 0) {
    ptx::wait_for_previous_kernel();  // later kernels wait only for this one
  }
}

}  // namespace attngen::prefill::sharing
