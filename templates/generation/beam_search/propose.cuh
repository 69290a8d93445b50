// The first two launches of a step find each beam's best tokens. Slices have a fixed size, so a request's
// results depend on neither its batch nor the card.
#pragma once

#include "device/ptx/numbers.cuh"
#include "generation/beam_search/block.cuh"
#include "generation/beam_search/inspect.cuh"

namespace attngen::beam_search {

using OwnLogits = float[kLogitsPerThread];

// `count` logits remain from this thread's first.
DEVICE void load(const Step& step, int64_t first, int count, OwnLogits& logits) {
  if (step.format == Format::fp32) {
    const float* source = reinterpret_cast<const float*>(step.logits) + first;
    UNROLL
    for (int i = 0; i < kLogitsPerThread; ++i)
      logits[i] = i * kThreads < count ? source[i * kThreads] : -INFINITY;
    return;
  }
  const uint16_t* source = reinterpret_cast<const uint16_t*>(step.logits) + first;
  uint32_t bits[kLogitsPerThread];
  UNROLL
  for (int i = 0; i < kLogitsPerThread; ++i) bits[i] = i * kThreads < count ? source[i * kThreads] : 0;
  UNROLL
  for (int i = 0; i < kLogitsPerThread; ++i) {
    const float2 pair =
        step.format == Format::fp16 ? ptx::unpack<Dtype::fp16>(bits[i]) : ptx::unpack<Dtype::bf16>(bits[i]);
    logits[i] = i * kThreads < count ? pair.x : -INFINITY;
  }
}

// What to subtract before exp. A row of nothing but -inf then sums to 0.
DEVICE float shift_for(float maximum) { return maximum == -INFINITY ? 0 : maximum; }

DEVICE void scan(const Step& step) {
  const int sequence = blockIdx.x / step.slice_count, width = step.state.width;
  if (!step.reads_logits(step.slot_of(sequence / width), sequence % width)) return;
  const int first = blockIdx.x % step.slice_count * kSliceLogits + threadIdx.x;
  OwnLogits logits;
  load(step, sequence * step.logits_stride + first, step.vocab - first, logits);

  // maximum = max logit,   sum = sum exp(logit - maximum)
  float own_maximum = -INFINITY, sum = 0;
  int own_best = 0;
  UNROLL
  for (int i = 0; i < kLogitsPerThread; ++i)
    if (logits[i] > own_maximum) own_maximum = logits[i], own_best = i;
  const float maximum = block_max(own_maximum);
  UNROLL
  for (const float logit : logits) sum += __expf(logit - shift_for(maximum));
  sum = block_sum(sum);
  if (threadIdx.x == 0) step.slices[blockIdx.x] = {maximum, sum};

  __shared__ TopK top_k;
  const auto for_each_key = [&](SortKey threshold, auto visit) {
    const float least = value_of(threshold);  // NaN if the threshold is below all numbers
    UNROLL
    for (int i = 0; i < kLogitsPerThread; ++i)
      if (!(logits[i] < least)) visit(key_of(logits[i], first + i * kThreads));
  };
  top_k.find(step.proposal_count, step.slice_keys + int64_t{blockIdx.x} * step.proposal_count,
             key_of(own_maximum, first + own_best * kThreads), for_each_key);
}

DEVICE int finished_by(const Step& step, int slot, int beam, int token) {
  const int length = step.state.length(step.state.beams, slot, beam);
  const int32_t* history = &step.state.beams.tokens(slot, beam);
  int finished = length + 1 >= step.limit(slot) ? kLength : 0;
  for (int i = 0; i < step.end_token_count; ++i)
    if (step.end_tokens(slot, i) == token) finished |= kEndToken;
  for (int i = 0; i < step.stop_words.width; ++i) {
    const decoder::Word word = step.stop_words.word(slot, i);
    if (word.length && word.last() == token && decoder::ends_with(history, length, word.without_last()))
      finished |= kStopWord;
  }
  return finished;
}

DEVICE void propose(const Step& step) {
  if (const int row = int(blockIdx.x) - step.rows * step.state.width; row >= 0) return inspect(step, row);
  const int slot = step.slot_of(blockIdx.x / step.state.width), beam = blockIdx.x % step.state.width;
  if (slot < 0) return;
  const int count = step.proposal_count, own = threadIdx.x;
  Proposal* proposals = step.proposals + int64_t{blockIdx.x} * count;
  if (!step.reads_logits(slot, beam)) {  // it can only be padded, which costs nothing
    const int finished = step.finished(slot, beam) | kEndToken;
    if (own < count) proposals[own] = {step.state.pad_tokens(slot), own == 0 ? 0 : -INFINITY, finished};
    return;
  }

  // log_prob = logit - maximum - log(sum),  with the slices' sums brought to one maximum
  const Slice* slices = step.slices + int64_t{blockIdx.x} * step.slice_count;
  float maximum = -INFINITY, sum = 0;
  for (int i = own; i < step.slice_count; i += kThreads) maximum = fmaxf(maximum, slices[i].maximum);
  maximum = shift_for(block_max(maximum));
  for (int i = own; i < step.slice_count; i += kThreads)
    sum += slices[i].sum * expf(slices[i].maximum - maximum);
  sum = block_sum(sum);

  __shared__ TopK top_k;
  __shared__ SortKey sorted[kMaxProposals];
  const SortKey* keys = step.slice_keys + int64_t{blockIdx.x} * step.slice_count * count;
  top_k.find_among(count, sorted, step.slice_count * count, [&](int i) { return keys[i]; });
  if (own >= count) return;
  const SortKey key = sorted[own];
  if (isnan(sum) || key == kNoKey) {
    proposals[own] = {0, -INFINITY, isnan(sum) ? kInvalid : 0};
    return;
  }
  const float log_prob = step.keep_scale ? value_of(key) : value_of(key) - maximum - logf(sum);
  proposals[own] = {index_of(key), log_prob, finished_by(step, slot, beam, index_of(key))};
}

}  // namespace attngen::beam_search
