// The constants of one pass of a backward kernel. `Spec` holds the values that the plan chose.
#pragma once

#include "attention/backward/problem.h"
#include "device/swizzled_tile.h"

namespace attngen::backward {

template <class SpecOfKernel, Pass kWhich>
struct PassConfig {
  using Spec = SpecOfKernel;
  static constexpr Pass kPass = kWhich;
  static constexpr Dtype kDtype = Spec::dtype;
  static constexpr int kDimQk = Spec::dim_qk, kDimV = Spec::dim_v;  // smaller heads are padded with zeros
  static constexpr int kThreads = Spec::threads;

  static constexpr bool kHoldsKeys = kPass != Pass::queries;
  static constexpr int kHeld = kHoldsKeys ? Spec::held_keys : Spec::held;  // the rows of a tile
  static constexpr int kWidth = kHoldsKeys ? Spec::rows : Spec::keys;      // those of a step

  static constexpr bool kNeedsDs = kPass != Pass::values;  // to sum dK, or dQ
  static constexpr bool kSumsValues =
      kPass == Pass::values || (kPass == Pass::keys && !Spec::sums_values_apart);
  static constexpr bool kIsFused = Spec::is_fused;  // the pass over keys also adds up dQ
  // Both consumers have the same keys: one sums dV, and the other dK.
  static constexpr bool kSplitsRoles = kHoldsKeys && Spec::splits_roles;
  static constexpr bool kGoesThroughCap = true;  // dS is that of the scores before the softcap

  // Its sums, S and dP leave no registers to round P before dP has arrived.
  static constexpr bool kIsCrowded = kIsFused && kDimQk + kWidth > 192;

  // A consumer's part of a step's dQ is 64 channels of so many queries.
  static constexpr int kPartRows = kDimQk > kSlabChannels ? kWidth : kWidth / kSumParts;
  static constexpr int kPartFloats = kSlabChannels * kPartRows;

  static constexpr Option kSoftcapping = Spec::softcapping, kAlibi = Spec::alibi, kDropout = Spec::dropout;
  static constexpr Option kBias = Spec::bias, kDistanceBias = Spec::distance_bias;
  static constexpr Option kKeyRanges = Spec::key_ranges, kCustomMask = Spec::custom_mask;
};

// Rows of K and V, or of Q and dO.
template <class Config, int kRows>
struct TilePair {
  using Qk = SwizzledTile<kRows, Config::kDimQk>;
  using V = SwizzledTile<kRows, Config::kDimV>;

  Qk qk;
  V v;
};

// Where one side of the products lies: K and V, or Q and dO.
template <bool kIsKeys>
struct Side {
  DEVICE static const Rows& qk(const Problem& p) { return kIsKeys ? p.forward.k : p.forward.q; }
  DEVICE static const Rows& v(const Problem& p) { return kIsKeys ? p.forward.v : p.grad_out; }
  DEVICE static int token(const Item& item, int row) {
    return (kIsKeys ? item.sequence.kv_first : item.sequence.q_first) + row;
  }
  DEVICE static int head(const Item& item, int query_head) { return kIsKeys ? item.kv_head : query_head; }
};

}  // namespace attngen::backward
