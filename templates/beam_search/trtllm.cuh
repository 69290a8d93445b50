// Reads TensorRT-LLM's forms of histories and of word lists.
#pragma once

#include "beam_search/problem.h"

namespace attngen::beam_search {

// A block for each request. Its positions are cut into spans, and a thread for each span and beam first finds
// where that beam's ancestors leave the span. Those answers then lead each beam through the later spans
// quickly.
DEVICE void trace(const Trace& tree) {
  __shared__ int exits[kThreads];
  const int slot = blockIdx.x, width = tree.width, spans = kThreads / width;
  const int span = threadIdx.x / width, beam = threadIdx.x % width;
  int length = 0;
  for (int i = 0; i < width; ++i) length = greater(length, lesser(tree.lengths(slot, i), tree.max_length));
  const int span_length = ceil_div(length, spans);
  const int begin = lesser(span * span_length, length), end = lesser(begin + span_length, length);
  const auto parent_of = [&](int child, int position) {
    return clamp(tree.tree_parents(slot, child, position), 0, width - 1);
  };

  int ancestor = beam;
  for (int position = end - 1; position >= begin; --position) ancestor = parent_of(ancestor, position);
  exits[threadIdx.x] = ancestor;
  __syncthreads();

  ancestor = beam;
  for (int later = spans - 1; later > span; --later) ancestor = exits[later * width + ancestor];
  for (int position = end - 1; position >= begin; --position) {
    const int parent = parent_of(ancestor, position);
    tree.tokens(slot, beam, position) = tree.tree_tokens(slot, ancestor, position);
    if (tree.log_probs) tree.log_probs(slot, beam, position) = tree.tree_log_probs(slot, ancestor, position);
    ancestor = parent;
  }
}

DEVICE void collect_words(const WordCollection& lists) {
  const int slot = blockIdx.x;
  const int32_t* list = reinterpret_cast<const int32_t*>(lists.addresses(slot));
  const int width = list && lists.widths(slot) <= lists.width ? lists.widths(slot) : 0;
  for (int i = threadIdx.x; i < lists.width; i += kThreads)
    for (int row = 0; row < 2; ++row)
      lists.out(slot, row, i) = i < width ? list[int64_t{row} * width + i] : -1;
}

}  // namespace attngen::beam_search
