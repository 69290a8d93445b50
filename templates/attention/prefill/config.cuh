// The constants of each back end's prefill kernel.
#pragma once

#include "attention/parts/config.cuh"

namespace attngen::prefill {

template <class Spec>
struct PortableConfig : attention::CommonConfig<Spec> {
  static constexpr int kKeys = Spec::keys;  // of a step
  // 8-bit Q and K may have scales by token, and V by channel.
  static constexpr Option kSage = is_8_bit(Spec::dtype) ? Spec::sage : Option::off;
  static constexpr bool kDropout = Spec::dropout;
  static constexpr bool kDrawsAhead = false;  // the next tile is found while this one is attended
  // A tile may be cut into parts, and there is a combine kernel.
  static constexpr bool kSplitsKeys = Spec::splits_keys;
  static constexpr bool kFollowsSortedLists = Spec::key_blocks == Option::on;
  // Skip-softmax has an order of its own.
  static constexpr bool kJudgesVariantMask = Spec::Variant::kHasMask && !Spec::skip_softmax;
  // The blocks that share a tile: its rows in a relay (hopper/relay.cuh), or else its channels
  // (hopper/pair.cuh).
  static constexpr int kTileBlocks = 1;
  static constexpr bool kRelays = false;

  // Of the kDimV that this thread's warp sums.
  DEVICE static constexpr int first_channel() { return 0; }
};

// For a kernel with a producer warpgroup.
template <class Spec>
struct ProducerConfig : PortableConfig<Spec> {
  static constexpr bool kDrawsAhead = true;
  static constexpr Dtype kInputDtype = Spec::dtype;       // 8-bit inputs are multiplied as they are
  static constexpr bool kUsesTma = Spec::uses_tma;        // for K and V, which are otherwise gathered
  static constexpr int kLoadingWarps = kUsesTma ? 1 : 4;  // a warp that is left over schedules
  static constexpr int kQueryStages = Spec::query_stages;
  static constexpr int kKeyStages = Spec::key_stages;        // of K, and of V
  static constexpr int kStagingBytes = Spec::staging_bytes;  // for the output of each consumer warp
  static constexpr bool kTransposesValues = false;           // the producer turns V into Vᵀ
  static constexpr bool kCopiesRuns = false;                 // of keys that share a page
};

template <class Spec>
struct BlackwellConfig : ProducerConfig<Spec> {
  static constexpr bool kJudgesVariantMask = false;
};

template <class Spec>
struct HopperConfig : ProducerConfig<Spec> {
  static constexpr bool kTransposesValues = is_8_bit(Spec::dtype);
  static constexpr int kLoadingWarps = Spec::loading_warps;
  static constexpr bool kCopiesRuns = Spec::copies_runs;
  static constexpr bool kStagesBias = Spec::stages_bias, kHasRoomForRows = true;

  static constexpr int kTileBlocks = Spec::is_paired ? 2 : 1;
  static constexpr bool kRelays = Spec::relays;
  static constexpr int kDimQk = Spec::dim_qk / (kRelays ? 1 : kTileBlocks), kDimV = Spec::dim_v / kTileBlocks;
  static_assert(kTileBlocks == 1 || Spec::dim_qk == Spec::dim_v);

  DEVICE static int first_channel() {
    return (kRelays ? threadIdx.x / 128 - 1 : blockIdx.x % kTileBlocks) * kDimV;
  }
};

}  // namespace attngen::prefill
