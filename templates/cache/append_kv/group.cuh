// One lane's part of a group: the same chunk of one head of Q, K or V in each pass.
#pragma once

#include "cache/append_kv/token.cuh"
#include "device/channels.cuh"

namespace attngen::append_kv {

template <Dtype kDtype, int kSpans = 1>
class Group {
 public:
  static constexpr int kPasses = append_kv::kPasses / kSpans;

  Chunk chunks[kPasses];

  DEVICE const Transfer& transfer() const { return *transfer_; }
  DEVICE int chunk_index() const { return chunk_index_; }

  // Starts the loads of a token's group number `index`, and waits for none.
  DEVICE void load(const Problem& problem, int outer, int inner, int index, int span = 0) {
    transfer_ = &problem.transfer_of(index);
    const int place = span * kWarpLanes + ptx::lane();
    const int heads = transfer().heads_per_pass, head_in_pass = transfer().chunks.quotient(place);
    // Lanes left over after a pass's last whole head get no head, and a chunk that no head has.
    const bool is_spare = head_in_pass >= heads;
    chunk_index_ = is_spare ? kMaxChunks : transfer().chunks.remainder(place);
    first_head_ =
        is_spare ? transfer().heads : (index - transfer().first_group) * kPasses * heads + head_in_pass;

    UNROLL
    for (Chunk& chunk : chunks) chunk = {};
    for_each_head(transfer().source, {outer, inner}, [&](int pass, bool exists, const char* head) {
      if (exists) chunks[pass] = reinterpret_cast<const Chunk*>(head)[chunk_index_];
    });
  }

  // Writes x / scale in the destination's format. The whole warp calls this.
  DEVICE void store(Slot slot, int sequence) const {
    if (transfer().format == KvDtype::same && !transfer().scale.data) {
      return write(slot, [&](int pass) { return chunks[pass]; });
    }
    float factors[kPasses];
    read_inverse_scales(sequence, factors);
    const auto scaled = [&](int pass) { return Channels::from<kDtype>(chunks[pass]).times(factors[pass]); };
    switch (transfer().format) {
      case KvDtype::same:
        return write(slot, [&](int pass) { return scaled(pass).template to_chunk<kDtype>(); });
      case KvDtype::fp8:
        if (transfer().is_e5m2) return write(slot, [&](int pass) { return scaled(pass).to_e5m2(); });
        return write(slot, [&](int pass) { return scaled(pass).to_fp8(); });
      case KvDtype::int8:
        return write(slot, [&](int pass) { return scaled(pass).to_int8(); });
      case KvDtype::nvfp4:
        uint8_t block_scales[kPasses];
        write(slot, [&](int pass) {
          const Fp4Channels fp4 = scaled(pass).to_nvfp4();
          block_scales[pass] = fp4.block_scale;
          return fp4.codes;
        });
        for_each_head(transfer().block_scales, slot, [&](int pass, bool exists, char* head) {
          if (exists && chunk_index_ % 2 == 0) head[chunk_index_ / 2] = block_scales[pass];
        });
    }
  }

 private:
  DEVICE int head_of(int pass) const { return first_head_ + pass * transfer().heads_per_pass; }

  template <class Visit>
  DEVICE void for_each_head(const Rows& rows, Slot slot, Visit visit) const {
    const int64_t stride = transfer().heads_per_pass * rows.head_stride;
    char* head = rows.at(slot.page, slot.offset, first_head_);
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass, head += stride) {
      visit(pass, head_of(pass) < transfer().heads, head);
    }
  }

  template <class Encode>
  DEVICE void write(Slot slot, Encode encode) const {
    for_each_head(transfer().destination, slot, [&](int pass, bool exists, char* head) {
      auto stored = encode(pass);
      if (exists) reinterpret_cast<decltype(stored)*>(head)[chunk_index_] = stored;
    });
  }

  DEVICE void read_inverse_scales(int sequence, float (&factors)[kPasses]) const {
    UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      factors[pass] = transfer().scale.at_or(sequence, lesser(head_of(pass), transfer().heads - 1), 1.f);
    }
    UNROLL
    for (float& factor : factors) factor = __frcp_rn(factor);
  }

  const Transfer* transfer_;
  int chunk_index_, first_head_;
};

}  // namespace attngen::append_kv
