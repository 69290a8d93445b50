// Stores and reads one chunk of a row, in any format. Chunks count through the latent and then k_pe.
#pragma once

#include "device/ptx/numbers.cuh"
#include "mla/cache/problem.h"
#include "mla/cache/v4_row.cuh"

namespace attngen::mla_cache {

template <Dtype kDtype>
DEVICE Chunk nan_chunk() {
  const uint32_t pair = ptx::pack<kDtype>(NAN, NAN);
  return {{pair, pair, pair, pair}};
}

template <Dtype kDtype>
class Row {
 public:
  DEVICE Row(const Cache& cache, Slot slot, float scale)
      : bytes_(cache.rows.at(slot.page, slot.offset, 0)),
        v4_(cache.v4_rows, slot),
        format_(cache.format),
        scale_(scale) {}

  // The whole warp calls this, with chunks of the latent in the order of its lanes, or zeros past its end.
  DEVICE void store_latent(int index, const Chunk& chunk, bool exists) const {
    if (format_ != Format::packed) return store_rest(index, chunk, exists);
    const Channels real = Channels::from<kDtype>(chunk);
    const float scale = mla::fp8_group_scale<Packed::kGroupChunks>(real);
    if (!exists) return;
    at<uint64_t>(0, index) = real.times(__frcp_rn(scale)).to_fp8();
    if (index % Packed::kGroupChunks == 0) group_scale(index) = scale;
  }

  // Likewise, for k_pe.
  DEVICE void store_rest(int index, const Chunk& chunk, bool exists) const {
    const Channels real = Channels::from<kDtype>(chunk);
    if (format_ == Format::v4) return v4_.store(index, real, exists);
    if (!exists) return;
    if (format_ == Format::same) {
      at<Chunk>(0, index) = chunk;
    } else if (format_ == Format::fp8) {
      at<uint64_t>(0, index) = real.times(__frcp_rn(scale_)).to_fp8();
    } else {
      bf16_chunk(index) = real.to_chunk<Dtype::bf16>();
    }
  }

  DEVICE Chunk read(int index) const {
    if (format_ == Format::same) return at<Chunk>(0, index);
    if (format_ == Format::v4) return v4_.read(index).template to_chunk<kDtype>();
    if (format_ == Format::packed && index >= Packed::kLatentChunks)
      return Channels::from<Dtype::bf16>(Chunk(bf16_chunk(index))).to_chunk<kDtype>();
    const float scale = format_ == Format::packed ? group_scale(index) : scale_;
    return mla::from_fp8(at<uint64_t>(0, index)).times(scale).template to_chunk<kDtype>();
  }

 private:
  template <class T>
  DEVICE T& at(int offset, int index) const {
    return reinterpret_cast<T*>(bytes_ + offset)[index];
  }

  DEVICE Chunk& bf16_chunk(int index) const {
    return at<Chunk>(Packed::kRopeOffset, index - Packed::kLatentChunks);
  }
  DEVICE float& group_scale(int index) const {
    return at<float>(Packed::kScalesOffset, index / Packed::kGroupChunks);
  }

  char* bytes_;
  mla::V4Row v4_;
  Format format_;
  float scale_;
};

}  // namespace attngen::mla_cache
