// Reads TensorRT-LLM's forms of histories and of word lists.
#pragma once

#include "generation/beam_search/inspect.cuh"

namespace attngen::beam_search {

DEVICE void give_bad_trace(const Trace& tree, int slot) {
  mark_bad(tree.finished, slot, tree.width);
  for (int beam = 0; beam < tree.width; ++beam) {
    for (int position = threadIdx.x; position < tree.max_length; position += kThreads) {
      tree.tokens(slot, beam, position) = kNoToken;
      if (tree.log_probs) tree.log_probs(slot, beam, position) = NAN;
    }
  }
}

// A block for each request. Its positions are cut into spans, and a thread for each span and beam first finds
// where that beam's ancestors leave the span. Those answers then lead each beam through the later spans
// quickly.
DEVICE void trace(const Trace& tree) {
  __shared__ int exits[kThreads];
  const int slot = blockIdx.x, width = tree.width, spans = kThreads / width;
  const int span = threadIdx.x / width, beam = threadIdx.x % width;
  int length = 0;
  for (int i = 0; i < width; ++i) length = greater(length, lesser(tree.lengths(slot, i), tree.max_length));
  Finding finding;
  const bool is_running = Status(tree.finished, slot, width).is_running;
  finding.require_within(Demand::sequence_lengths, tree.lengths(slot, beam), 0, tree.max_length);
  if (is_running && __syncthreads_or(span == 0 && finding.report(tree.alarm, slot)))
    return give_bad_trace(tree, slot);

  const int span_length = ceil_div(length, spans);
  const int begin = lesser<int64_t>(int64_t{span} * span_length, length),
            end = begin + lesser(span_length, length - begin);
  bool is_past_bad_parent = false;  // where nothing is in use
  const auto parent_of = [&](int child, int position) {
    const int parent = tree.tree_parents(slot, child, position);
    if (position > 0 && !is_past_bad_parent)
      finding.require_within(Demand::tree_parents, parent, 0, width - 1);
    return clamp(parent, 0, width - 1);
  };

  int ancestor = beam;
  for (int position = end - 1; position >= begin; --position) ancestor = parent_of(ancestor, position);
  exits[threadIdx.x] = finding ? ~ancestor : ancestor;
  __syncthreads();

  finding = {};  // only the parents on a beam's own path are in use
  ancestor = beam;
  for (int later = spans - 1; later > span; --later) {
    const int exit = exits[later * width + ancestor];
    is_past_bad_parent |= exit < 0;
    ancestor = exit < 0 ? ~exit : exit;
  }
  for (int position = end - 1; position >= begin; --position) {
    const int parent = parent_of(ancestor, position);
    tree.tokens(slot, beam, position) = tree.tree_tokens(slot, ancestor, position);
    if (tree.log_probs) tree.log_probs(slot, beam, position) = tree.tree_log_probs(slot, ancestor, position);
    ancestor = parent;
  }
  if (is_running && __syncthreads_or(finding.report(tree.alarm, slot))) give_bad_trace(tree, slot);
}

// How many columns of the slot's list can be read.
DEVICE int checked_width(const WordCollection& lists, int slot) {
  const int64_t address = lists.addresses(slot);
  const int width = lists.widths(slot);
  if (!Status(lists.finished, slot, lists.beams).is_running || address == 0 || width == 0) return 0;
  const bool fits = 0 < width && width <= lists.width;
  if (fits && address > 0 && address % sizeof(int32_t) == 0) return width;
  if (threadIdx.x == 0)
    lists.alarm.raise(fits ? Demand::word_list_addresses : Demand::word_list_widths, slot,
                      fits ? address : width);
  mark_bad(lists.finished, slot, lists.beams);
  return 0;
}

DEVICE void collect_words(const WordCollection& lists) {
  const int slot = blockIdx.x, width = checked_width(lists, slot);
  const int32_t* list = reinterpret_cast<const int32_t*>(lists.addresses(slot));
  for (int i = threadIdx.x; i < lists.width; i += kThreads)
    for (int row = 0; row < 2; ++row)
      lists.out(slot, row, i) = i < width ? list[int64_t{row} * width + i] : -1;
}

}  // namespace attngen::beam_search
