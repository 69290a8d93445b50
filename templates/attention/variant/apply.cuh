// Applies one of the spec's own variants to the scores of 16 rows. code.j2 writes its expressions.
#pragma once

#include <type_traits>

#include "attention/parts/tile.h"
#include "attention/variant/bounds.cuh"
#include "device/fragment.h"

namespace attngen::attention {

// What the names in an expression stand for, in one query row.
struct VariantPlace {
  const VariantArguments& arguments;
  const Sequence& sequence;
  Query query;           // token -1 in a sequence without queries
  float unit, per_unit;  // a score is held as a multiple of `unit`

  DEVICE int q_pos() const { return sequence.prefix() + query.token; }
  DEVICE int head() const { return query.head; }
  DEVICE int request() const { return sequence.index; }
  DEVICE int q_len() const { return sequence.q_len; }
  DEVICE int kv_len() const { return sequence.kv_len; }

  template <class T>
  DEVICE T of_head(int array) const {
    return arguments.arrays[array].at<T>(0, query.head);
  }
  template <class T>
  DEVICE T of_request(int array) const {
    return arguments.arrays[array].at<T>(0, sequence.index);
  }
  template <class T>
  DEVICE T of_query(int array) const {
    return arguments.arrays[array].at<T>(sequence.index, sequence.q_first + query.token);
  }
  template <class T>
  DEVICE T of_key(int array, int key) const {
    return arguments.arrays[array].at<T>(sequence.index, key);
  }
};

struct NoVariant {
  static constexpr bool kHasMask = false;
  struct Row {};
};

template <class Config>
class VariantRules {
  using Variant = typename Config::Variant;

 public:
  static constexpr bool kExists = !std::is_same_v<Variant, NoVariant>;

  DEVICE void start(const Problem& problem, const Sequence& sequence, Query upper, Query lower, float unit) {
    unit_ = unit;
    const float per_unit = ptx::rounded_reciprocal(unit);
    rows_[0] = Variant::row({problem.variant, sequence, upper, unit, per_unit});
    rows_[1] = Variant::row({problem.variant, sequence, lower, unit, per_unit});
  }

  // `first_key` is the key in the lane's first slot.
  template <int kSize>
  DEVICE void apply(const Problem& problem, const Sequence& sequence, float (&scores)[kSize], int first_key,
                    bool may_hide = true) const {
    const VariantPlace at{problem.variant, sequence, {}, unit_, 0.f};  // the rest is in `rows_`
    UNROLL
    for (int slot = 0; slot < kSize / 2; ++slot) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        float& score = scores[fragment::element(half, slot)];
        const int column = fragment::column(0, slot);
        const bool hidden_by_bias = kMayHaveBias && score == -INFINITY;
        score = Variant::score(at, rows_[half], score, first_key, column);
        if (hidden_by_bias) score = -INFINITY;
      }
    }
    if constexpr (Variant::kHasMask) {
      if (may_hide) apply_mask(at, scores, first_key);
    }
  }

 private:
  static constexpr bool kMayHaveBias = Config::kBias != Option::off || Config::kDistanceBias != Option::off;

  template <int kSize>
  DEVICE void apply_mask(const VariantPlace& at, float (&scores)[kSize], int first_key) const {
    using Bits = fragment::SlotBits<2 * kSize>;
    constexpr int kSlotsAtOnce = 4;  // with all at once, a long mask spills
    Bits visible[2] = {};
    NO_UNROLL
    for (int first = 0; first < kSize / 2; first += kSlotsAtOnce) {
      const int key = first_key + fragment::column(0, first);
      UNROLL
      for (int half = 0; half < 2; ++half) {
        Bits bits = 0;
        UNROLL
        for (int slot = 0; slot < kSlotsAtOnce; ++slot) {
          bits |= Variant::mask(at, rows_[half], key, fragment::column(0, slot)) << slot;
        }
        visible[half] |= bits << first;
      }
    }
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int slot = 0; slot < kSize / 2; ++slot) {
        if (!(visible[half] >> slot & 1)) scores[fragment::element(half, slot)] = -INFINITY;
      }
    }
  }

  typename Variant::Row rows_[2];
  float unit_;
};

}  // namespace attngen::attention
