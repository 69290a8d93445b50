// The constants that prefill and decode kernels share. `Spec` holds the values that the plan chose for one
// kernel, under their names in a spec.
#pragma once

#include "attention/variant/apply.cuh"

namespace attngen::attention {

template <class Spec>
struct CommonConfig {
  static constexpr bool kIs8Bit = is_8_bit(Spec::dtype);  // Q, K and V all are
  // The 16-bit type of the products. Where 8-bit inputs are widened, it is fp16.
  static constexpr Dtype kDtype = kIs8Bit ? Dtype::fp16 : Spec::dtype;
  // How each input is stored; `same` is as kDtype.
  static constexpr KvDtype kQueryFormat = !kIs8Bit                    ? KvDtype::same
                                          : Spec::dtype == Dtype::fp8 ? KvDtype::fp8
                                                                      : KvDtype::int8;
  static constexpr KvDtype kKeyFormat = kIs8Bit ? kQueryFormat : Spec::kv_dtype;
  static constexpr KvDtype kValueFormat = kIs8Bit ? KvDtype::fp8 : Spec::kv_dtype;

  static constexpr int kDimQk = Spec::dim_qk, kDimV = Spec::dim_v;  // smaller heads are padded with zeros
  static constexpr int kRows = Spec::rows;                          // of a tile
  static constexpr int kThreads = Spec::threads, kSharedBytes = Spec::shared_bytes;  // of a block
  static constexpr int kBlocksPerSm = Spec::blocks_per_sm;  // which limits a thread's registers

  // The spec's own code for scores and masks, or NoVariant.
  using Variant = typename Spec::Variant;

  // An Option is compiled out, compiled in, or asked of the Problem at run time. Where keys lie:
  static constexpr Option kPaged = Spec::paged;  // in pages
  static constexpr Option kBeams = Spec::beams;  // in the pages of other beams
  static constexpr Option kRing = Spec::ring;    // in a bounded cache, whose first tokens may be kept

  static constexpr bool kFollowsSortedLists = false;  // in the listed blocks; see sorted_lists.h

  // What changes the scores:
  static constexpr Option kSoftcapping = Spec::softcapping;     // cap * tanh(S / cap)
  static constexpr Option kAlibi = Spec::alibi;                 // a slope for each head, times the distance
  static constexpr Option kBias = Spec::bias;                   // a matrix, or a row by query and distance
  static constexpr Option kDistanceBias = Spec::distance_bias;  // a table by head and distance
  static constexpr bool kStagesBias = false;                    // see staged_bias.cuh
  // Whether a kernel with biases has the registers to hold their RowFacts through a tile.
  static constexpr bool kHasRoomForRows = false;

  // What masks them, besides causality and the window, which every kernel has:
  static constexpr Option kChunks = Spec::chunks;           // a query sees only its own chunk
  static constexpr Option kKeyRanges = Spec::key_ranges;    // a query also sees a range of its own
  static constexpr Option kCustomMask = Spec::custom_mask;  // the caller's blocks and bits
  static constexpr bool kJudgesVariantMask = false;         // for whole steps, before they are taken
  // A draft token sees only the drafts that are its ancestors.
  static constexpr Option kTreeMask = std::is_same_v<Variant, NoVariant> ? Spec::tree_mask : Option::off;

  static constexpr bool kExpectsEmptyRows = kBias != Option::off || kCustomMask != Option::off;

  // The softmax and the results:
  static constexpr bool kDropout = false;                         // which only prefill may have
  static constexpr Option kSinks = Spec::sinks;                   // a logit for each head joins the row's sum
  static constexpr Option kTokenSinks = Spec::token_sinks;        // or one for each token and head
  static constexpr Option kFastFp8 = Spec::fast_fp8;              // e4m3 weights need no exponential
  static constexpr bool kSkipsSoftmax = Spec::skip_softmax;       // steps of negligible weight are left out
  static constexpr Option kReturnSoftmax = Spec::return_softmax;  // the LSE, or the maximum and sum
  static constexpr Option kQuantizedOutput = Spec::quantized_output;  // to FP8 or NVFP4
};

}  // namespace attngen::attention
