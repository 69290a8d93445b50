// At head size 512 over a paged cache, where no load can serve two blocks, a pair divides a tile's channels.
// Each holds half of Q, K, V and the output, so no key is loaded twice and no product is repeated. They add
// up their halves of the scores, and since a + b is b + a, both then take the same softmax.
#pragma once

#include "device/ptx/cluster.cuh"

namespace attngen::prefill::hopper {

// Where a warp swaps kVectors values a lane with the same warp of the other block. Both whole warps call
// `prepare`, `send` for each index, and `receive`, with uses that count from 0.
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

  DEVICE void send(int index, uint4 vector) const {
    ptx::store_in_block(in_partner(place(0)) + index * sizeof(inbox_[0]), vector,
                        in_partner(landed_.address()));
  }

  // `take(index, vector)` gets each of the other warp's.
  template <class Take>
  DEVICE void receive(uint32_t use, Take take) {
    landed_.wait(use % 2);
    UNROLL
    for (int i = 0; i < kVectors; ++i) take(i, ptx::load_shared(place(i)));
    __syncwarp();
    if (ptx::lane() == 0) ptx::arrive_in_block(in_partner(taken_.address()));
  }

 private:
  DEVICE static uint32_t in_partner(uint32_t address) {
    return ptx::address_in_block(address, ptx::block_rank() ^ 1);
  }
  DEVICE uint32_t place(int index) const { return ptx::shared_address(&inbox_[index][ptx::lane()]); }

  uint4 inbox_[kVectors][32];
  ptx::Mbarrier landed_, taken_;
};

template <int kSize>
DEVICE void send_scores(const float (&scores)[kSize], Exchange<kSize / 4>& exchange) {
  const auto bits = [&](int i) { return __float_as_uint(scores[i]); };
  UNROLL
  for (int i = 0; i < kSize; i += 4) exchange.send(i / 4, {bits(i), bits(i + 1), bits(i + 2), bits(i + 3)});
}

template <int kSize>
DEVICE void add_partners_scores(float (&scores)[kSize], Exchange<kSize / 4>& exchange, uint32_t use) {
  exchange.receive(use, [&](int i, uint4 other) {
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
    exchange_.send(0, {count});
    exchange_.receive(use, [&](int, uint4 other) { count += other.x; });
    if (ptx::lane() == 0) uses_ = use + 1;
    __syncwarp();
    return ptx::uniform(count);
  }

 private:
  Exchange<1> exchange_;
  uint32_t uses_;
};

}  // namespace attngen::prefill::hopper
