// dS of 64 queries and 64 keys, for any head size: the channels pass through shared memory a slab at a time.
#pragma once

#include "attention/backward/copy.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/steps.cuh"
#include "device/products.cuh"

namespace attngen::backward::biases {

constexpr int kTile = BiasParams::kTile;

template <Dtype kOfKernel>
struct ConfigOf {
  static constexpr Dtype kDtype = kOfKernel;
  static constexpr int kThreads = 2 * kTile, kWidth = kTile;
  static constexpr bool kHoldsKeys = false, kNeedsDs = true, kSumsValues = false, kIsCrowded = false;
  static constexpr bool kGoesThroughCap = false;  // biases are added after it
  static constexpr Option kSoftcapping = Option::runtime, kAlibi = Option::runtime,
                          kDropout = Option::runtime, kBias = Option::runtime,
                          kDistanceBias = Option::runtime, kKeyRanges = Option::runtime,
                          kCustomMask = Option::runtime;
};

struct Storage {
  using Slab = SwizzledTile<kTile, kSlabChannels>;

  union {
    struct {
      Slab q, k, grad_out, v;
    } slabs;
    float ds[kTile][kTile + 1];
  };
  float of_warps[kTile / 16];
};

using Fragment = float[kTile / 2];

// The item for some of a request's queries, with one head.
DEVICE Item item_of(const BiasParams& params, int request, int head, int tile) {
  const attention::Problem& problem = params.problem.forward;
  Item item = query_tile(problem, params.schedule.requests[request], tile, kTile);
  item.kv_head = head / (problem.heads / problem.kv_heads);
  item.first_head = head;
  item.first_slot = params.schedule.slots[request];
  return item;
}

// The whole block calls this. False, with nothing computed, if no query sees any of the keys.
template <class Config>
DEVICE bool compute_ds(Fragment& ds, const BiasParams& params, Storage& storage, const Item& item,
                       int first_key) {
  const attention::Problem& problem = params.problem.forward;
  Step step{first_key, item.first_head, first_key < item.clear_begin || first_key + kTile > item.clear_end};
  if (first_key + kTile <= item.begin || !is_shown<Config>(problem, item, step)) return false;

  const int first_row = threadIdx.x / 32 * 16, request = item.sequence.index;
  const auto& [q, k, grad_out, v] = storage.slabs;
  Fragment scores = {};
  UNROLL
  for (float& x : ds) x = 0;
  NO_UNROLL
  for (int channel = 0; channel < greater(problem.head_dim.qk, problem.head_dim.v);
       channel += kSlabChannels) {
    const auto copy = [&](const Storage::Slab& slab, const Rows& rows, bool is_keys, int channels) {
      const char* start = is_keys ? rows.at(request, item.sequence.kv_first + first_key, item.kv_head)
                                  : rows.at(request, item.sequence.q_first + item.first, item.first_head);
      const Span live = is_keys ? Span{item.begin - first_key, item.end - first_key} : Span{0, item.count};
      copy_tile<Config::kThreads>(slab, start + 2 * channel, rows.token_stride, live, channels - channel);
    };
    const auto multiply = [&](Fragment& sums, const Storage::Slab& a, const Storage::Slab& b) {
      warp::mma_ABt<Config::kDtype, 1>([&](int) { return sums; },
                                       warp::Operand<Storage::Slab>{ptx::shared_address(&a), first_row},
                                       warp::Operand<Storage::Slab>{ptx::shared_address(&b)});
    };
    __syncthreads();
    copy(storage.slabs.q, problem.q, false, problem.head_dim.qk);
    copy(storage.slabs.k, problem.k, true, problem.head_dim.qk);
    copy(storage.slabs.grad_out, params.problem.grad_out, false, problem.head_dim.v);
    copy(storage.slabs.v, problem.v, true, problem.head_dim.v);
    ptx::drain_copies();
    __syncthreads();
    multiply(scores, q, k);
    multiply(ds, grad_out, v);
  }
  ScoreGradients<Config>({problem, item, first_row, step})
      .apply(scores, ds, RowStatistics<kTile>(params, item, first_row, params.schedule.slot_rows), [] {});
  return true;
}

// Afterwards any thread may read all of it from `storage.ds`.
DEVICE void share(const Fragment& ds, Storage& storage) {
  __syncthreads();
  UNROLL
  for (int half = 0; half < 2; ++half) {
    float* row = storage.ds[threadIdx.x / 32 * 16 + fragment::row(ptx::lane(), half)];
    UNROLL
    for (int slot = 0; slot < kTile / 4; ++slot)
      row[fragment::column(ptx::lane(), slot)] = ds[fragment::element(half, slot)];
  }
  __syncthreads();
}

}  // namespace attngen::backward::biases
