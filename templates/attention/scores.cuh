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
    NO_UNROLL for (int word = 0; word < draft / 32; ++word) count += __popc(bits[word]);
    return count;
  }
};

// Scores stay in whatever unit is cheapest: times `to_log2()` they are base-2 logits.
template <class Config>
class ScoreRules {
 public:
  // `first_row` is the first of the warp's 16 rows within the tile.
  DEVICE ScoreRules(const Problem& problem, const Tile& tile, int first_row)
      : problem_(problem), tile_(tile), first_row_(first_row) {
    const float scale = problem.scale * problem.k_scale.at_or(tile.sequence.index, tile.kv_head, 1.f);
    const float unit = softcapping() ? problem.softcap : scale;
    to_log2_ = unit * kLog2E;
    to_tanh_ = scale * ptx::reciprocal(unit);
    if (!alibi()) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      slope_[half] = problem.alibi_slopes.at(tile.sequence.index, query(half).head) * ptx::reciprocal(unit);
      position_[half] = position(half);
    }
  }

  DEVICE float to_log2() const { return to_log2_; }

  template <int kSize>
  DEVICE void apply(float (&scores)[kSize], int step, bool needs_mask) const {
    if (softcapping()) {
      UNROLL for (float& score : scores) score = ptx::tanh(score * to_tanh_);
    }
    if (alibi()) add_alibi(scores, tile_.keys.span(step, 2 * kSize).first);
    if (needs_mask) mask(scores, tile_.keys.span(step, 2 * kSize));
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

  template <int kSize>
  DEVICE void add_alibi(float (&scores)[kSize], int first_key) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float distance = position_[half] - first_key - fragment::column(ptx::lane(), 0);
      UNROLL for (int slot = 0; slot < kSize / 2; ++slot) {
        float& score = scores[fragment::element(half, slot)];
        score = fmaf(fabsf(distance - fragment::column(0, slot)), -slope_[half], score);
      }
    }
  }

  template <int kSize>
  DEVICE void mask(float (&scores)[kSize], KeySpan span) const {
    const auto below = [&](int key) { return fragment::slots_below<2 * kSize>(ptx::lane(), key - span.first); };
    UNROLL for (int half = 0; half < 2; ++half) {
      const int here = position(half);
      auto visible = ~below(greater(here - problem_.window_left, 0));
      if constexpr (Config::kRing != Option::off) visible |= below(kept());
      visible &= below(lesser(here + problem_.window_right + 1, span.end));
      if (tree()) {
        const int prefix = tile_.sequence.prefix();
        const auto drafts = below(lesser(prefix + query(half).token + 1, span.end)) & ~below(prefix);
        visible = (visible & below(prefix)) | visible_drafts(scores, half, here, span.first, drafts);
      }
      UNROLL for (int slot = 0; slot < kSize / 2; ++slot) {
        if (!(visible >> slot & 1)) scores[fragment::element(half, slot)] = ATTNGEN_MINUS_INFINITY;
      }
    }
  }

  // Drafts sit at their depth, not at their index, so this also corrects their ALiBi. Trees are small: the loop
  // is rolled to keep kernels small too.
  template <int kSize, class Bits>
  DEVICE Bits visible_drafts(float (&scores)[kSize], int half, int here, int first_key, Bits candidates) const {
    const Ancestors path = ancestors(half);
    const int prefix = tile_.sequence.prefix();
    Bits visible = 0;
    NO_UNROLL for (; candidates; candidates &= candidates - 1) {
      const int slot = __ffsll(candidates) - 1, key = first_key + fragment::column(ptx::lane(), slot);
      const int there = prefix + path.count_before(key - prefix);
      if (!path.has(key - prefix) || (there < here - problem_.window_left && there >= kept())) continue;
      visible |= Bits{1} << slot;
      if (!alibi()) continue;
      const float correction = slope_[half] * (abs(here - key) - (here - there));
      UNROLL for (int other = 0; other < kSize / 2; ++other) {
        scores[fragment::element(half, other)] += other == slot ? correction : 0.f;
      }
    }
    return visible;
  }

  const Problem& problem_;
  const Tile& tile_;
  int first_row_;
  float to_log2_, to_tanh_;
  float slope_[2];
  int position_[2];
};

}  // namespace attngen::attention
