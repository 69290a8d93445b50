// The rows of K or V that one warp holds for one step: how they are copied, and their product.
#pragma once

#include "attention/decode/narrow_rows.cuh"
#include "attention/decode/schedule.h"
#include "attention/parts/gather.cuh"

namespace attngen::decode {

// Lanes i and i + 16 pass the place of row i. Each `member` of a squad has its own share of the channels.
template <class Config, attention::Side kSide>
class StepRows {
  static constexpr bool kIsKeys = kSide == attention::Side::keys;
  static constexpr KvDtype kFormat = kIsKeys ? Config::kKeyFormat : Config::kValueFormat;
  static constexpr bool kIsNarrow = kFormat != KvDtype::same;
  static constexpr int kChannels = (kIsKeys ? Config::kDimQk : Config::kDimV) / Config::kSquadWarps;
  using Narrow = NarrowOperand<Config::kDtype, kFormat, kChannels>;
  using KeyPlace = attention::KeyPlace;

 public:
  using Order = ChannelOrder<kFormat>;
  using Buffer =
      std::conditional_t<kIsNarrow, NarrowRows<kFormat, kChannels>, SwizzledTile<kStepKeys, kChannels>>;
  static constexpr float kFactor = Narrow::kFactor;  // what `add_values` leaves for its caller to multiply by

  DEVICE StepRows(const Problem& problem, Buffer& buffer, int kv_head, int member)
      : problem_(problem), buffer_(buffer), kv_head_(kv_head), first_channel_(member * kChannels) {}

  DEVICE void start(KeyPlace place) const {
    const char* row =
        address_in(kIsKeys ? problem_.k : problem_.v, place) + 2 * first_channel_ / Order::kPerUnit;
    if constexpr (kIsNarrow) {
      copy(reinterpret_cast<typename Buffer::Codes&>(buffer_), place.token < 0 ? nullptr : row);
      if constexpr (Buffer::kHasScales) copy_scales(place);
    } else {
      copy(buffer_, place.token < 0 ? nullptr : row);
    }
  }

  // S += Q Kᵀ, where S starts as 0
  template <int kBands, class QTile>
  DEVICE void add_scores(float (&scores)[kBands][kStepKeys / 2], warp::Operand<QTile> queries,
                         KeyPlace place) const {
    if constexpr (kIsNarrow) {
      narrow(place).mma_ABt(scores, queries);
      UNROLL
      for (auto& band : scores) {
        UNROLL
        for (float& score : band) score *= kFactor;
      }
    } else {
      warp::mma_ABt<Config::kDtype, kBands>([&](int band) { return scores[band]; }, queries,
                                            warp::Operand<Buffer>{address()});
    }
  }

  // O += P V / kFactor, with the channels in `Order`
  template <class Output, class Weights>
  DEVICE void add_values(Output& output, const Weights& weights, KeyPlace place) const {
    if constexpr (kIsNarrow) {
      narrow(place).mma_AB(output, weights);
    } else {
      warp::mma_AB<Config::kDtype>(output, weights, warp::Operand<Buffer>{address()});
    }
  }

 private:
  DEVICE uint32_t address() const { return ptx::shared_address(&buffer_); }
  DEVICE int channels() const {
    const int all = kIsKeys ? problem_.head_dim.qk : problem_.head_dim.v;
    return Config::kSquadWarps == 1 ? all : clamp(all - first_channel_, 0, kChannels);
  }

  // Of no use for a key that is not to be read. Unsigned indices take half the instructions.
  DEVICE const char* address_in(const Rows& rows, KeyPlace place) const {
    return rows.at(0, 0, kv_head_) + uint32_t(place.outer) * uint64_t(rows.outer_stride) +
           uint32_t(place.token) * uint64_t(rows.token_stride);
  }
  DEVICE const char* block_scales(KeyPlace place) const {
    return address_in(kIsKeys ? problem_.k_block_scales : problem_.v_block_scales, place) +
           first_channel_ / kFp4BlockChannels;
  }
  DEVICE static int lead_of(const char* scales) { return reinterpret_cast<uintptr_t>(scales) & 2; }

  template <class Tile>
  DEVICE void copy(Tile& tile, const char* row) const {
    attention::RowGather<Tile, kStepKeys, Config::kDtype>(tile, 0).start(row, channels() / Order::kPerUnit);
  }

  // Where none is copied the codes are 0, and any byte widens to a finite scale.
  DEVICE void copy_scales(KeyPlace place) const {
    const char* scales = block_scales(place);
    const int lead = lead_of(scales),
              bytes = place.token < 0 || channels() == 0 ? 0 : lead + channels() / kFp4BlockChannels;
    const uint32_t row = address() + Buffer::scales_offset(ptx::lane() % kStepKeys);
    UNROLL
    for (int word = 0; word < Buffer::kScaleWords; word += 2) {
      const int at = 4 * (word + ptx::lane() / kStepKeys);
      if (at < bytes) ptx::copy_word_async(row + at, scales - lead + at, lesser(bytes - at, 4));
    }
  }

  DEVICE Narrow narrow(KeyPlace place) const {
    return Narrow(address(), Config::kIs8Bit ? E4m3::widening(Config::kDtype) : problem_.cache_widening,
                  lead_of(block_scales(place)));
  }

  const Problem& problem_;
  Buffer& buffer_;
  int kv_head_, first_channel_;
};

}  // namespace attngen::decode
