// Looks for bad values in a row's request. The threads of a block share the work, and vote afterwards.
#pragma once

#include "generation/decoder/problem.h"
#include "generation/sample/finding.h"

namespace attngen::decoder {

using sample::Finding;

// A thread's part: every `step`-th item of a list, from `first` on.
struct Stripe {
  int first, step;

  // Lists are short. Starting each at another eighth of the block lets their loads overlap.
  HOST_DEVICE Stripe shifted(int eighths) const { return {(first + eighths * (step / 8)) % step, step}; }
};

// `slot_at(row)` is what the caller gave.
template <class SlotAt>
HOST_DEVICE Finding inspect_slot(SlotAt slot_at, int row, int rows, int slot_count, Stripe stripe) {
  Finding finding;
  const int slot = slot_at(row);
  if (stripe.first == 0) finding.require_within(Demand::request_slots, slot, kNoSlot, slot_count - 1);
  if (slot < 0 || slot >= slot_count) return finding;
  for (int64_t other = stripe.first; other < rows; other += stripe.step)
    finding.require((slot_at(other) != slot) | (other == row), Demand::distinct_slots, slot);
  return finding;
}

HOST_DEVICE void inspect_words(const WordLists& lists, int slot, int vocab, Demand of_ends, Demand of_tokens,
                               Stripe stripe, Finding& finding) {
  NO_UNROLL
  for (int64_t index = stripe.first; index < lists.width; index += stripe.step) {
    const int32_t* ends = lists.ends(slot);
    const int begin = index ? ends[index - 1] : 0, end = ends[index];
    finding.require(end < 0 || (0 <= begin && begin <= end && end <= lists.width), of_ends, end);
    const Word word = lists.word(slot, index);
    NO_UNROLL
    for (int i = 0; i < word.length; ++i) finding.require_within(of_tokens, word.tokens[i], 0, vocab - 1);
  }
}

HOST_DEVICE void inspect_end_tokens(const Requests& r, int request, int vocab, Stripe stripe,
                                    Finding& finding) {
  NO_UNROLL
  for (int64_t i = stripe.first; i < r.end_token_count; i += stripe.step)
    finding.require_within(Demand::end_tokens, r.end_tokens.at(request, i), -1, vocab - 1);
}

HOST_DEVICE void inspect_settings(const Requests& r, int slot, int request, Finding& finding) {
  const int length = r.lengths.at(slot);
  finding.require_within(Demand::sequence_lengths, length, 0, r.capacity);
  finding.require_within(Demand::prompt_lengths, r.prompt_lengths.at(slot), 0, length);
  finding.require_within(Demand::temperature, r.temperature.at(request), 0.f);
  finding.require_within(Demand::repetition_penalty, r.repetition_penalty.at(request), FLT_MIN);
  finding.require_within(Demand::presence_penalty, r.presence_penalty.at(request), -FLT_MAX);
  finding.require_within(Demand::frequency_penalty, r.frequency_penalty.at(request), -FLT_MAX);
  finding.require_within(Demand::min_new_tokens, r.min_new_tokens.at(request), 0);
  finding.require_within(Demand::no_repeat_ngram_size, r.no_repeat_ngram_size.at(request), 0);
}

// Only in a request's first step, since its later tokens are the decoder's own.
HOST_DEVICE void inspect_prompt(const Requests& r, int slot, int vocab, Stripe stripe, Finding& finding) {
  const int length = r.lengths.at(slot), most = r.allows_virtual_tokens ? INT32_MAX : vocab - 1;
  if ((length != r.prompt_lengths.at(slot)) | (length > r.capacity)) return;
  for (int64_t place = stripe.first; place < length; place += stripe.step)
    finding.require_within(Demand::prompt_tokens, r.history(slot)[place], 0, most);
}

// What both operations read.
HOST_DEVICE void inspect_request(const Requests& r, int slot, int request, int vocab, Stripe stripe,
                                 Finding& finding) {
  if (stripe.shifted(1).first == 0) inspect_settings(r, slot, request, finding);
  inspect_words(r.bad_words, request, vocab, Demand::bad_word_ends, Demand::bad_word_tokens, stripe, finding);
  inspect_prompt(r, slot, vocab, stripe, finding);
}

// It loads little that processing the row has not, since every block of the row does this.
HOST_DEVICE Finding inspect_processing(const ProcessProblem& p, int slot, Stripe stripe) {
  const Requests& r = p.requests;
  const int request = slot / r.rows_per_setting;
  Finding finding;
  inspect_request(r, slot, request, p.logits.vocab, stripe, finding);
  if (r.generated(slot) < r.min_new_tokens.at(request))
    inspect_end_tokens(r, request, p.logits.vocab, stripe, finding);
  return finding;
}

HOST_DEVICE Finding inspect_step(const StepProblem& p, int slot, Stripe stripe) {
  const int vocab = p.logits.vocab;
  Finding finding;
  inspect_request(p.requests, slot, slot, vocab, stripe, finding);
  inspect_end_tokens(p.requests, slot, vocab, stripe.shifted(2), finding);
  inspect_words(p.stop_words, slot, vocab, Demand::stop_word_ends, Demand::stop_word_tokens,
                stripe.shifted(4), finding);
  if (stripe.shifted(5).first > 0) return finding;
  sample::inspect_filters(p.top_k.at(slot), p.top_p.at(slot), p.min_p.at(slot), finding);
  finding.require_within(Demand::current_top_p, p.current_top_p.at(slot), 0.f, 1.f);
  finding.require_within(Demand::top_p_decay, p.top_p_decay.at(slot), FLT_MIN, 1.f);
  finding.require_within(Demand::top_p_floor, p.top_p_floor.at(slot), 0.f, 1.f);
  finding.require_within(Demand::top_p_reset_token, p.top_p_reset_token.at(slot), -1);
  finding.require_within(Demand::max_lengths, p.max_lengths.at(slot), 0);
  return finding;
}

}  // namespace attngen::decoder
