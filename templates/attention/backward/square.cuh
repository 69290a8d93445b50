// The products of 64 queries and 64 keys, for any head size: the channels pass through shared memory a slab
// at a time.
#pragma once

#include "attention/backward/copy.cuh"
#include "attention/backward/scores.cuh"
#include "attention/backward/steps.cuh"
#include "device/products.cuh"

namespace attngen::backward::square {

struct Config {
  static constexpr int kWidth = kSquare;
  static constexpr bool kHoldsKeys = false, kSumsValues = false, kIsCrowded = false;
  static constexpr bool kGoesThroughCap = false;  // biases are added after it
};

using Fragment = float[kSquare / 2];

// Of Q and K, or of dO and V.
struct Slabs {
  using Slab = SwizzledTile<kSquare, kSlabChannels>;

  Slab by_query, by_key;
};

DEVICE int first_row() { return threadIdx.x / 32 * 16; }

// The item for some of a request's queries, with one head.
DEVICE Item item_of(const Params& params, int request, int head, int tile) {
  const attention::Problem& problem = params.problem.forward;
  Item item = query_tile(problem, params.schedule.requests[request], tile, kSquare);
  item.kv_head = head / (problem.heads / problem.kv_heads);
  item.first_head = head;
  item.first_slot = params.schedule.slots[request];
  item.has_coarse_rows = params.schedule.summary->has_coarse_rows;
  return item;
}

DEVICE Step step_of(const Item& item, int first_key) {
  return {first_key, item.first_head, first_key < item.clear_begin || first_key + kSquare > item.clear_end};
}

// Q Kᵀ, and with two of each also dO Vᵀ. The whole block calls this.
template <Dtype kDtype, int kCount>
DEVICE void multiply(Fragment (&products)[kCount], Slabs (&slabs)[kCount], const Problem& problem,
                     const Item& item, int first_key) {
  const attention::Problem& forward = problem.forward;
  const Sequence& sequence = item.sequence;
  UNROLL
  for (int i = 0; i < kCount * kSquare / 2; ++i) products[i % kCount][i / kCount] = 0;
  const int channels[] = {forward.head_dim.qk, forward.head_dim.v};
  NO_UNROLL
  for (int channel = 0; channel < greater(channels[0], channels[kCount - 1]); channel += kSlabChannels) {
    __syncthreads();
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto copy = [&](const Slabs::Slab& slab, const Rows& rows, int token, int head, Span live) {
        copy_tile<kSquareThreads>(slab, rows.at(sequence.index, token, head) + 2 * channel, rows.token_stride,
                                  live, channels[i] - channel);
      };
      copy(slabs[i].by_query, i ? problem.grad_out : forward.q, sequence.q_first + item.first,
           item.first_head, {0, item.count});
      copy(slabs[i].by_key, i ? forward.v : forward.k, sequence.kv_first + first_key, item.kv_head,
           {item.begin - first_key, item.end - first_key});
    }
    ptx::drain_copies();
    __syncthreads();
    UNROLL
    for (int i = 0; i < kCount; ++i) {
      using Operand = warp::Operand<Slabs::Slab>;
      warp::mma_ABt<kDtype, 1>([&](int) { return products[i]; },
                               Operand{ptx::shared_address(&slabs[i].by_query), first_row()},
                               Operand{ptx::shared_address(&slabs[i].by_key)});
    }
  }
}

}  // namespace attngen::backward::square
