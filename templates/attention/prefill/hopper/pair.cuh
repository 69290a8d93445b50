// At head size 512, a pair of blocks attends each tile. Each holds half the channels of Q, K, V and the
// output, so no key is loaded twice and no product is repeated. They add up their halves of the scores, and
// since a + b is b + a, both then take the same softmax.
#pragma once

#include "device/ptx/cluster.cuh"

namespace attngen::prefill::hopper {

// Where a warp swaps kVectors values a lane with the same warp of the other block. Both whole warps call
// `prepare` and then `swap`, with uses that count from 0.
template <int kVectors>
class Exchange {
 public:
  DEVICE void init() {
    landed_.init(1);
    taken_.init(1);
  }

  DEVICE void prepare(uint32_t use) {
    taken_.wait(use % 2 ^ 1);
    if (ptx::lane() == 0) landed_.arrive_expecting(sizeof(inbox_));
  }

  // `own(i)` gives a vector to send, and `take(i, vector)` gets the other warp's.
  template <class Own, class Take>
  DEVICE void swap(uint32_t use, Own own, Take take) {
    const uint32_t here = ptx::shared_address(&inbox_[0][ptx::lane()]);
    const uint32_t there = in_partner(here), landed_there = in_partner(landed_.address());
    UNROLL
    for (int i = 0; i < kVectors; ++i)
      ptx::store_in_block(there + i * sizeof(inbox_[0]), own(i), landed_there);
    landed_.wait(use % 2);
    UNROLL
    for (int i = 0; i < kVectors; ++i) take(i, ptx::load_shared(here + i * sizeof(inbox_[0])));
    __syncwarp();
    if (ptx::lane() == 0) ptx::arrive_in_block(in_partner(taken_.address()));
  }

 private:
  DEVICE static uint32_t in_partner(uint32_t address) {
    return ptx::address_in_block(address, ptx::block_rank() ^ 1);
  }

  uint4 inbox_[kVectors][32];
  ptx::Mbarrier landed_, taken_;
};

template <int kSize>
DEVICE void add_partners_scores(float (&scores)[kSize], Exchange<kSize / 4>& exchange, uint32_t use) {
  const auto bits = [&](int i) { return __float_as_uint(scores[i]); };
  exchange.swap(
      use, [&](int i) { return uint4{bits(4 * i), bits(4 * i + 1), bits(4 * i + 2), bits(4 * i + 3)}; },
      [&](int i, uint4 other) {
        scores[4 * i] += __uint_as_float(other.x);
        scores[4 * i + 1] += __uint_as_float(other.y);
        scores[4 * i + 2] += __uint_as_float(other.z);
        scores[4 * i + 3] += __uint_as_float(other.w);
      });
}

// Draws one ticket for all the blocks of a tile. One whole warp of each calls `count_up`.
template <int kBlocks>
struct TicketCounter {
  DEVICE void init() {}
  DEVICE static int count_up(uint32_t* counter) {
    return ptx::uniform(ptx::lane() == 0 ? atomicAdd(counter, 1) : 0);
  }
};

template <>
class TicketCounter<2> {
 public:
  DEVICE void init() {
    exchange_.init();
    uses_ = 0;
  }

  DEVICE int count_up(uint32_t* counter) {
    const uint32_t use = uses_;
    uint32_t count = ptx::block_rank() == 0 ? TicketCounter<1>::count_up(counter) : 0;
    exchange_.prepare(use);
    exchange_.swap(use, [&](int) { return uint4{count}; }, [&](int, uint4 other) { count += other.x; });
    if (ptx::lane() == 0) uses_ = use + 1;
    __syncwarp();
    return ptx::uniform(count);
  }

 private:
  Exchange<1> exchange_;
  uint32_t uses_;
};

}  // namespace attngen::prefill::hopper
