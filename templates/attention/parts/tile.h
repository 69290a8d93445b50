// The index arithmetic of one unit of work: some query rows of one sequence, and the keys that they may see.
#pragma once

#include <cmath>

#include "attention/parts/sequence.h"

namespace attngen::attention {

// For the host. A kernel passes its own Config, so that it carries no code for the options that it lacks.
struct AnyConfig {
  static constexpr Option kTreeMask = Option::runtime, kChunks = Option::runtime,
                          kKeyRanges = Option::runtime, kKeyBlocks = Option::runtime,
                          kQuantizedOutput = Option::runtime, kBias = Option::runtime,
                          kCustomMask = Option::runtime, kSage = Option::runtime;
};

// Requests that are too long for the mask's words are prompts, and plainly causal.
HOST_DEVICE bool is_tree(const Problem& problem, const Sequence& sequence) {
  return problem.tree_mask.data && sequence.q_len > 0 && sequence.q_len <= 32 * problem.tree_words;
}

// Keys [first, end). In a step, column 0 holds key `first`, and keys from `end` on are not read, but zeroed.
struct KeySpan {
  int first, end;
};

// Steps over the kept tokens [0, kept_end), if a window leaves them behind, and then over [begin, end).
struct KeyWalk {
  int kept_end, kept_steps;
  int begin, end;
  int steps;                   // at least 1, so that rows with no key take the same path as others
  int clear_begin, clear_end;  // the steps in which every query sees every key

  HOST_DEVICE KeySpan span(int step, int width) const {
    if (step < kept_steps) return {step * width, kept_end};
    return {begin + (step - kept_steps) * width, end};
  }
  HOST_DEVICE bool needs_mask(int step) const { return step < clear_begin || step >= clear_end; }

  // The walk over steps [first, last) alone. `first` is 0, or past the kept tokens.
  HOST_DEVICE KeyWalk cut(int first, int last, int width) const {
    if (first == 0) return {kept_end, kept_steps, begin, end, last, clear_begin, clear_end};
    return {0, 0, span(first, width).first, end, last - first, clear_begin - first, clear_end - first};
  }
};

// The keys that causality, the window and chunks leave to a position. Neither end ever falls as the position
// rises.
template <class Config>
HOST_DEVICE KeySpan reach_of(const Problem& problem, int position) {
  int left = problem.window_left, right = problem.window_right;
  if (enabled(Config::kChunks, problem.chunk.value)) {
    if (position < 0) return {position, position};
    const int into_chunk = problem.chunk.remainder(position);
    left = lesser(left, into_chunk);
    right = lesser(right, problem.chunk.value - 1 - into_chunk);
  }
  return {position - left, position + right + 1};
}

// The keys that a query sees besides those in its reach.
HOST_DEVICE KeySpan key_range(const Problem& problem, const Sequence& sequence, int token) {
  const int32_t* ends =
      reinterpret_cast<const int32_t*>(problem.key_ranges.at(sequence.index, sequence.q_first + token, 0));
  const KeySpan range = {greater(ends[0], 0), lesser(ends[1], sequence.kv_len)};
  return range.first < range.end ? range : KeySpan{kUnbounded, 0};
}

// The smallest span that holds the key ranges of every `stride`th token.
HOST_DEVICE KeySpan hull_of_key_ranges(const Problem& problem, const Sequence& sequence, int token_begin,
                                       int token_end, int stride = 1) {
  KeySpan hull = {kUnbounded, 0};
  NO_UNROLL
  for (int token = token_begin; token < lesser(token_end, sequence.q_len); token += stride) {
    const KeySpan range = key_range(problem, sequence, token);
    hull = {lesser(hull.first, range.first), greater(hull.end, range.end)};
  }
  return hull;
}

// The walk for query tokens [token_begin, token_end) in steps of `width` keys, stretched to take in `ranges`.
template <class Config>
HOST_DEVICE KeyWalk walk_keys(const Problem& problem, const Sequence& sequence, int token_begin,
                              int token_end, int width, KeySpan ranges = {kUnbounded, 0}) {
  const bool tree = Config::kTreeMask != Option::off && is_tree(problem, sequence);
  // A draft's position is its depth, which can be anything up to its index.
  const KeySpan lowest = reach_of<Config>(problem, sequence.prefix() + (tree ? 0 : token_begin));
  const KeySpan highest =
      reach_of<Config>(problem, sequence.prefix() + lesser(token_end, sequence.q_len) - 1);

  KeyWalk walk{};
  walk.steps = 1;
  walk.end = clamp(highest.end, ranges.end, sequence.kv_len);
  if (token_begin >= sequence.q_len || walk.end == 0) return walk.end = 0, walk;

  if (const int earliest = lesser(lowest.first, ranges.first); earliest > problem.ring.kept) {
    walk.begin = earliest;
    walk.kept_end = problem.ring.kept;
    walk.kept_steps = ceil_div(walk.kept_end, width);
  }
  walk.steps = walk.kept_steps + ceil_div(walk.end - walk.begin, width);

  const int seen_by_all_begin = greater(highest.first, walk.begin);
  const int seen_by_all_end = lesser(tree ? lesser(sequence.prefix(), lowest.end) : lowest.end, walk.end);
  walk.clear_begin = walk.kept_steps + ceil_div(seen_by_all_begin - walk.begin, width);
  walk.clear_end = walk.kept_steps + greater(seen_by_all_end - walk.begin, 0) / width;
  return walk;
}

struct Query {
  int token, head;
};

// Rows go by token and then by head, so that `packed_heads` heads of one group share each read of K and V.
struct Tile {
  Sequence sequence;
  int kv_head, first_head, first_row;
  Divisor packed_heads;
  KeyWalk keys;
  float scale, v_scale;  // of the scores and of the output, with those of the cache

  // A bad value is in use, so the results are to be NaN. Any thread may say so before they are written.
  HOST_DEVICE void spoil() { v_scale = NAN; }
  HOST_DEVICE bool is_spoiled() const { return v_scale != v_scale; }

  template <class Config>
  HOST_DEVICE void read_scales(const Problem& problem) {
    const float of_keys = problem.k_scale.at_or(sequence.index, kv_head, 1.f);
    const float of_values = problem.v_scale.at_or(sequence.index, kv_head, 1.f);
    const float of_output =
        Config::kQuantizedOutput != Option::off && problem.out_scale ? *problem.out_scale : 1.f;
    const bool are_good = is_positive_and_finite(of_keys) && is_positive_and_finite(of_values);
    scale = problem.scale * (are_good ? of_keys : 1.f);
    v_scale = are_good ? of_values : 1.f;
    if (sequence.is_bad() || (!are_good && sequence.kv_len > 0) || !is_positive_and_finite(of_output))
      spoil();
  }
  HOST_DEVICE Query query(int row) const {
    const int token = packed_heads.quotient(first_row + row);
    return {token, first_head + first_row + row - token * packed_heads.value};
  }
  // Of a tile's `rows`, those that belong to the request.
  HOST_DEVICE int live_rows(int rows) const {
    return lesser(sequence.q_rows * packed_heads.value - first_row, rows);
  }
  HOST_DEVICE bool exists(Query query) const { return query.token < sequence.q_rows; }
  HOST_DEVICE bool is_real(Query query) const { return query.token < sequence.q_len; }
  HOST_DEVICE char* address(const Rows& rows, Query query) const {
    return rows.at(sequence.index, sequence.q_first + query.token, query.head);
  }
};

}  // namespace attngen::attention
