// Turns the products q.k of 16 rows into scores: softcap, then ALiBi, then the mask.
#pragma once

#include "attention/fragment.h"
#include "attention/tile.h"
#include "ptx/numbers.cuh"
#include "ptx/warp.cuh"

namespace attngen::attention {

constexpr float kLog2E = 1.4426950408889634f, kLn2 = 0.6931471805599453f;
#define ATTNGEN_MINUS_INFINITY __uint_as_float(0xff800000u)

// One draft token's row of a tree mask.
struct Ancestors {
  const uint32_t* bits;

  DEVICE bool has(int draft) const { return bits[draft / 32] >> draft % 32 & 1; }
  DEVICE int count_before(int draft) const {
    int count = __popc(bits[draft / 32] & ((1u << draft % 32) - 1));
    NO_UNROLL
    for (int word = 0; word < draft / 32; ++word) count += __popc(bits[word]);
    return count;
  }
};

// Scores stay in whatever unit is cheapest: times `to_log2()` they are base-2 logits.
template <class Config, int kKeys>
class ScoreRules {
 public:
  static constexpr int kSlots = kKeys / 4;
  using Scores = float[2 * kSlots];
  using Bits = fragment::SlotBits<kKeys>;
  struct Visible {
    bool is_partial;
    Bits slots[2];
  };

  // `first_row` is the first of the warp's 16 rows within the tile.
  DEVICE ScoreRules(const Problem& problem, const Tile& tile, int first_row)
      : problem_(problem), tile_(tile), first_row_(first_row) {
    const float scale = tile.scale;
    const float unit = softcapping() ? problem.softcap : scale;
    to_log2_ = unit * kLog2E;
    to_tanh_ = scale * ptx::reciprocal(unit);
    if (!alibi()) return;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      slope_[half] = problem.alibi_slopes.at(tile.sequence.index, query(half).head) * ptx::reciprocal(unit);
      position_[half] = position(half);
    }
  }

  DEVICE float to_log2() const { return to_log2_; }

  // It needs no scores, so it can be worked out while they are being computed.
  DEVICE Visible visible(int step, bool needs_mask) const {
    if (!needs_mask) return {false};
    const KeySpan span = tile_.keys.span(step, kKeys);
    return {true, {visible_slots(0, span), visible_slots(1, span)}};
  }

  DEVICE void apply(Scores& scores, int step, Visible visible) const {
    if (softcapping()) {
      UNROLL
      for (float& score : scores) score = ptx::tanh(score * to_tanh_);
    }
    if (alibi()) add_alibi(scores, tile_.keys.span(step, kKeys).first);
    if (!visible.is_partial) return;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      if (alibi() && tree())
        move_alibi_to_depths(scores, half, tile_.keys.span(step, kKeys), visible.slots[half]);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!(visible.slots[half] >> slot & 1))
          scores[fragment::element(half, slot)] = ATTNGEN_MINUS_INFINITY;
      }
    }
  }

 private:
  DEVICE bool softcapping() const { return enabled(Config::kSoftcapping, problem_.softcap != 0); }
  DEVICE bool alibi() const { return enabled(Config::kAlibi, problem_.alibi_slopes.data); }
  DEVICE bool tree() const { return Config::kTreeMask != Option::off && is_tree(problem_, tile_.sequence); }
  DEVICE int kept() const { return Config::kRing != Option::off ? problem_.ring.kept : 0; }

  // Rows past the sequence stand in for its last one; their results are dropped.
  DEVICE Query query(int half) const {
    const Query query = tile_.query(first_row_ + fragment::row(ptx::lane(), half));
    return {lesser(query.token, tile_.sequence.q_len - 1), query.head};
  }
  DEVICE Ancestors ancestors(int half) const {
    return {reinterpret_cast<const uint32_t*>(tile_.address(problem_.tree_mask, query(half)))};
  }
  DEVICE int position(int half) const {
    const int token = query(half).token;
    return tile_.sequence.prefix() + (tree() ? ancestors(half).count_before(token) : token);
  }

  DEVICE static Bits below(KeySpan span, int key) {
    return fragment::slots_below<kKeys>(ptx::lane(), key - span.first);
  }
  DEVICE static int key_of(KeySpan span, int slot) {
    return span.first + fragment::column(ptx::lane(), slot);
  }

  DEVICE Bits visible_slots(int half, KeySpan span) const {
    const int here = position(half), earliest = here - problem_.window_left;
    Bits slots = ~below(span, greater(earliest, 0));
    if constexpr (Config::kRing != Option::off) slots |= below(span, kept());
    slots &= below(span, lesser(here + problem_.window_right + 1, span.end));
    if (!tree()) return slots;

    // Trees are small: loops over their drafts are rolled to keep kernels small too.
    const int prefix = tile_.sequence.prefix();
    const Ancestors path = ancestors(half);
    slots &= below(span, prefix);
    Bits drafts = below(span, lesser(prefix + query(half).token + 1, span.end)) & ~below(span, prefix);
    NO_UNROLL
    for (; drafts; drafts &= drafts - 1) {
      const int slot = __ffsll(drafts) - 1, draft = key_of(span, slot) - prefix;
      const int there = prefix + path.count_before(draft);
      if (path.has(draft) && (there >= earliest || greater(there, 0) < kept())) slots |= Bits{1} << slot;
    }
    return slots;
  }

  DEVICE void add_alibi(Scores& scores, int first_key) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const float distance = position_[half] - first_key - fragment::column(ptx::lane(), 0);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        float& score = scores[fragment::element(half, slot)];
        score = fmaf(fabsf(distance - fragment::column(0, slot)), -slope_[half], score);
      }
    }
  }

  // Drafts sit at their depth in the tree, not at their index.
  DEVICE void move_alibi_to_depths(Scores& scores, int half, KeySpan span, Bits visible) const {
    const int prefix = tile_.sequence.prefix(), here = position_[half];
    NO_UNROLL
    for (Bits drafts = visible & ~below(span, prefix); drafts; drafts &= drafts - 1) {
      const int slot = __ffsll(drafts) - 1, key = key_of(span, slot);
      const int there = prefix + ancestors(half).count_before(key - prefix);
      const float correction = slope_[half] * (abs(here - key) - (here - there));
      UNROLL
      for (int other = 0; other < kSlots; ++other) {
        scores[fragment::element(half, other)] += other == slot ? correction : 0.f;
      }
    }
  }

  const Problem& problem_;
  const Tile& tile_;
  int first_row_;
  float to_log2_, to_tanh_;
  float slope_[2];
  int position_[2];
};

}  // namespace attngen::attention
