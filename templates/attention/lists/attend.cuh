// Attends each block of keys with all the queries that list it. K and V stay in shared memory while rounds of
// gathered query rows pass by, 16 for each warp. Every block of threads takes an equal stretch of the rounds.
#pragma once

#include "attention/lists/params.h"
#include "attention/parts/gather.cuh"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "device/ptx/dependent_launch.cuh"
#include "device/softmax.cuh"

namespace attngen::lists {

template <class Config, int kKeys>
class Attender {
 public:
  using Keys = SwizzledTile<kKeys, kMostChannels>;
  using Queries = SwizzledTile<16, kMostChannels>;
  static constexpr int kWarps = kThreads / 32;

  // This block's rounds among those of the pass.
  struct Stretch {
    const Bucket* buckets;
    int bucket_count;
    int begin, end;
  };

  struct Storage {
    Keys k, v;
    Queries q[kWarps];
    Tile tile;  // of the bucket: its request, KV head and scales
    Stretch stretch;
  };

  DEVICE Attender(const Params& params, Storage& storage)
      : params_(params), problem_(params.problem), inversion_(params.inversion), storage_(storage) {}

  DEVICE void run() {
    // Later passes follow kernels that have waited for the buckets, and wait only before they write.
    const int pass = inversion_.pass_of(params_.window, params_.first_kv_head);
    if (pass == 0) ptx::wait_for_previous_kernel();
    const Tally tally = inversion_.tallies[pass];
    if (threadIdx.x == 0) {
      const int quota = tally.rounds / gridDim.x, longer = tally.rounds - quota * gridDim.x;
      const int begin = blockIdx.x * quota + lesser<int>(blockIdx.x, longer);
      storage_.stretch = {inversion_.buckets_of(pass), lesser(int(tally.buckets), inversion_.pass_entries()),
                          begin, begin + quota + (int(blockIdx.x) < longer)};
    }
    __syncthreads();
    const Stretch& stretch = storage_.stretch;
    NO_UNROLL
    for (int index = first_bucket(stretch); index < stretch.bucket_count; ++index) {
      const Bucket bucket = stretch.buckets[index];
      const int origin = bucket.first_round + kLoadRounds;
      if (greater(origin, stretch.begin) >= stretch.end) break;
      attend(bucket, greater(stretch.begin - origin, 0) * kRoundRows,
             lesser((stretch.end - origin) * kRoundRows, bucket.count * inversion_.group.value));
    }
    ptx::follow_previous_kernel();
  }

 private:
  using Side = attention::Side;
  static constexpr Dtype kDtype = Config::kDtype;
  static constexpr int kWarpKeys = kKeys / kWarps, kSlices = kMostChannels / kSliceChannels;

  DEVICE static int warp() { return threadIdx.x / 32; }

  DEVICE static int first_bucket(const Stretch& stretch) {
    int first = 0;
    NO_UNROLL
    for (int span = stretch.bucket_count; span > 1;) {
      span = ceil_div(span, kThreads);
      const int mine = first + threadIdx.x * span;
      const bool is_reached =
          mine < stretch.bucket_count && stretch.buckets[mine].first_round <= stretch.begin;
      first += greater(__syncthreads_count(is_reached) - 1, 0) * span;
    }
    return first;
  }

  // The bucket's rows from `first_row`, which starts a round, to `end_row`.
  DEVICE void attend(const Bucket& bucket, int first_row, int end_row) {
    // A row is known by the index of its partial result among the KV head's, or is -1. Lanes i and i + 16
    // hold the warp's row i, and find it two rounds ahead.
    const int* const entries = inversion_.entries_of(bucket.kv_head) + bucket.first;
    const Divisor group = inversion_.group;
    const auto row_of = [&](int round_row) {
      const int index = round_row + 16 * warp() + ptx::lane() % 16;
      return index < end_row ? entries[group.quotient(index)] * group.value + group.remainder(index) : -1;
    };
    int row = row_of(first_row), next_row = row_of(first_row + kRoundRows);
    load(bucket, row);
    ptx::wait_for_previous_kernel();

    // The four warps of a warpgroup stay together.
    const int own_rows = ptx::uniform(warp() / 4 * kWarpgroupRows);
    NO_UNROLL
    for (int at = ptx::uniform(first_row); at + own_rows < ptx::uniform(end_row); at += kRoundRows) {
      uint32_t queries[kSlices][4];
      take_queries(queries);
      start_queries(storage_.tile.sequence.index, storage_.tile.kv_head, next_row);
      const int later_row = row_of(at + 2 * kRoundRows);
      attend_rows(queries, row);
      row = next_row, next_row = later_row;
    }
    ptx::drain_copies();
    __syncthreads();
  }

  DEVICE void load(const Bucket& bucket, int row) {
    Tile tile{attention::sequence_at(problem_, bucket.request), bucket.kv_head};
    const KeySpan used = keys_in_use(problem_, tile.sequence, bucket.block);
    tile.keys.begin = bucket.block * problem_.key_blocks.size.value, tile.keys.end = used.end;
    const int column = warp() * kWarpKeys + ptx::lane() % kWarpKeys;
    attention::KeyPlace place = attention::locate_key<Config>(
        problem_, tile.sequence, {tile.keys.begin, tile.keys.begin + column < used.first ? 0 : used.end},
        column);
    start_queries(bucket.request, bucket.kv_head, row);
    tile.read_scales<Config>(problem_);
    int bad_page = 0;
    place.check<Config>(problem_, tile, bad_page);
    const attention::KvGather<Config, Side::keys, Keys, kWarpKeys> keys(problem_, storage_.k,
                                                                        warp() * kWarpKeys);
    const attention::KvGather<Config, Side::values, Keys, kWarpKeys> values(problem_, storage_.v,
                                                                            warp() * kWarpKeys);
    keys.start(place, tile.kv_head);
    values.start(place, tile.kv_head);
    attention::report_page(problem_, bucket.request, bad_page);
    if (__syncthreads_or(tile.is_spoiled())) tile.spoil();
    if (threadIdx.x == 0) storage_.tile = tile;
    ptx::drain_copies();
    keys.finish(place, tile.kv_head);
    values.finish(place, tile.kv_head);
    if constexpr (Config::kUsesWgmma) ptx::fence_async_proxy();
    __syncthreads();
  }

  // Along q's token axis.
  DEVICE int token_of(int request, int row) const {
    return params_.window * inversion_.window_tokens.value -
           (problem_.cu_seqlens_q ? 0 : request * problem_.q_tokens) +
           inversion_.length.quotient(inversion_.group.quotient(row));
  }

  DEVICE void start_queries(int request, int kv_head, int row) {
    const int head = kv_head * inversion_.group.value + inversion_.group.remainder(row);
    attention::RowGather<Queries, 16, kDtype>(storage_.q[warp()], 0)
        .start(row < 0 ? nullptr : problem_.q.at(request, token_of(request, row), head),
               problem_.head_dim.qk);
  }

  DEVICE void take_queries(uint32_t (&queries)[kSlices][4]) const {
    ptx::drain_copies();
    __syncwarp();
    const uint32_t first = warp::Operand<Queries>{ptx::shared_address(&storage_.q[warp()])}.down_first();
    UNROLL
    for (int slice = 0; slice < kSlices; ++slice)
      ptx::load_matrices(queries[slice], Queries::advance(first, 0, 2 * slice));
    __syncwarp();
  }

  DEVICE void attend_rows(const uint32_t (&queries)[kSlices][4], int row) const {
    // S = Q Kᵀ
    float scores[kKeys / 2];
    if constexpr (Config::kUsesWgmma) {
      warpgroup::mma_ABt<kDtype>(scores, queries, warpgroup::Operand<Keys>(ptx::shared_address(&storage_.k)));
      warpgroup::mma_wait(scores);
    } else {
      warp::mma_ABt<kDtype>(cleared(scores), queries, warp::ChannelRange<Keys, 1>{storage_.k});
    }

    // P = softmax(S)
    const float to_log2 = apply_rules(scores, row);
    OnlineSoftmax<kDtype> softmax;
    softmax.update(scores, to_log2);
    uint32_t weights[kKeys / 16][4];
    pack_weights<kDtype>(weights, scores);

    // O = P V
    float output[kMostChannels / 2];
    if constexpr (Config::kUsesWgmma) {
      warpgroup::mma_AB<kDtype>(output, weights,
                                warpgroup::Operand<Keys, Inner::rows>(ptx::shared_address(&storage_.v)));
      warpgroup::mma_wait(output);
    } else {
      warp::mma_AB<kDtype>(cleared(output), weights, warp::ChannelRange<Keys, 1>{storage_.v});
    }
    UNROLL
    for (int half = 0; half < 2; ++half) write(output, softmax, to_log2, half, row);
  }

  template <int kSize>
  DEVICE static auto& cleared(float (&sums)[kSize]) {
    UNROLL
    for (float& sum : sums) sum = 0;
    return sums;
  }

  // Caps and masks the scores. Gives what makes them base-2 logits.
  DEVICE float apply_rules(float (&scores)[kKeys / 2], int row) const {
    const Tile& tile = storage_.tile;
    if (problem_.softcap != 0) {
      const float to_tanh = tile.scale * ptx::reciprocal(problem_.softcap);
      UNROLL
      for (float& score : scores) score = ptx::tanh(score * to_tanh);
    }
    const int token = token_of(tile.sequence.index, row) - tile.sequence.q_first;
    const KeySpan reach = attention::reach_of<Config>(problem_, row < 0 ? 0 : tile.sequence.prefix() + token);
    const int first = reach.first - tile.keys.begin, end = lesser(reach.end, tile.keys.end) - tile.keys.begin;
    if (__any_sync(ptx::kAllLanes, row >= 0 && (first > 0 || end < kKeys))) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto below = [&](int column) {
          return fragment::slots_below<kKeys>(ptx::lane(),
                                              ptx::broadcast(column, fragment::row(ptx::lane(), half)));
        };
        const uint32_t visible = below(end) & ~below(first);
        UNROLL
        for (int slot = 0; slot < kKeys / 4; ++slot) {
          if (!(visible >> slot & 1)) scores[fragment::element(half, slot)] = ATTNGEN_MINUS_INFINITY;
        }
      }
    }
    return (problem_.softcap != 0 ? problem_.softcap : tile.scale) * kLog2E;
  }

  DEVICE void write(const float (&output)[kMostChannels / 2], const OnlineSoftmax<kDtype>& softmax,
                    float to_log2, int half, int lane_row) const {
    const Tile& tile = storage_.tile;
    const int row = ptx::broadcast(lane_row, fragment::row(ptx::lane(), half));
    float unused_factor;
    const RowTotal total = softmax.total(half, to_log2, /*true_maximum=*/problem_.stats.data, unused_factor);
    const float sum = softmax.sum(half), to_mean = sum == 0 ? 0.f : ptx::reciprocal(sum);
    if (row < 0) return;
    const int index = inversion_.first_row(tile.kv_head) + row;
    if (ptx::lane() % 4 == 0)
      reinterpret_cast<float2*>(inversion_.totals)[index] = {total.max,
                                                             tile.is_spoiled() ? tile.v_scale : total.sum};
    uint4* const chunks =
        reinterpret_cast<uint4*>(inversion_.means + int64_t{index} * (2 * inversion_.channels)) +
        ptx::lane() % 4;
    UNROLL
    for (int slot = 0; slot < kMostChannels / 4; slot += 8) {
      const auto pair = [&](int i) {
        const float* two = &output[fragment::element(half, slot + 2 * i)];
        return pack_results<kDtype>(two[0] * to_mean, two[1] * to_mean);
      };
      if (4 * slot < inversion_.channels)
        __stcg(chunks + slot / 2, uint4{pair(0), pair(1), pair(2), pair(3)});
    }
  }

  const Params& params_;
  const Problem& problem_;
  const Inversion& inversion_;
  Storage& storage_;
};

template <class Config, int kKeys>
DEVICE void attend(const Params& params) {
  using Storage = typename Attender<Config, kKeys>::Storage;
  static_assert(sizeof(Storage) <= Config::kSharedBytes);
  Attender<Config, kKeys>(params, ptx::shared_storage<Storage>()).run();
}

}  // namespace attngen::lists
