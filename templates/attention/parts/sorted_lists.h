// How a prefill kernel follows the sorted list of a sequence. Its walk goes over *places*: the listed keys in
// their order, counted from 0.
#pragma once

#include "attention/parts/tile.h"

namespace attngen::attention {

// The index of a request's first token among all of the batch.
HOST_DEVICE int first_token_of(const Problem& problem, const Sequence& sequence) {
  return problem.cu_seqlens_q ? sequence.q_first : sequence.index * problem.q_tokens;
}

// The places that a query sees. As with keys, neither end ever falls from one query to the next.
HOST_DEVICE KeySpan& listed_reach(const Problem& problem, const Sequence& sequence, int token, int kv_head) {
  const SortedLists& lists = problem.sorted_lists;
  const int index = (first_token_of(problem, sequence) + token) * lists.heads + lists.head_of(kv_head);
  return reinterpret_cast<KeySpan*>(lists.reaches)[index];
}

HOST_DEVICE int listed_key(const Problem& problem, const Tile& tile, int place) {
  const Divisor size = problem.key_blocks.size;
  const int index = size.quotient(place);
  return place + (problem.sorted_lists.blocks(tile.sequence.index, tile.kv_head)[index] - index) * size.value;
}

// Gives a tile of `tokens` queries its walk.
HOST_DEVICE void walk_places(const Problem& problem, Tile& tile, int tokens, int width) {
  const int first = tile.query(0).token, last = lesser(first + tokens, tile.sequence.q_len) - 1;
  tile.keys = {};
  tile.keys.steps = 1;
  if (first > last) return;
  const int places = problem.sorted_lists.blocks(tile.sequence.index, tile.kv_head)[-1];
  const KeySpan lowest = listed_reach(problem, tile.sequence, first, tile.kv_head);
  const KeySpan highest = listed_reach(problem, tile.sequence, last, tile.kv_head);
  const int begin = lowest.first, end = lesser(highest.end, places);
  if (places < 0) tile.spoil();
  if (begin >= end) return;
  tile.keys.begin = begin, tile.keys.end = end;
  tile.keys.steps = ceil_div(end - begin, width);
  tile.keys.clear_begin = ceil_div(highest.first - begin, width);
  tile.keys.clear_end = greater(lowest.end - begin, 0) / width;
}

}  // namespace attngen::attention
