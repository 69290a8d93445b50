// Checked beam search calls, as their kernels receive them. A step is four launches:
//   scan     a block for each slice of a beam's logits: its best tokens, and its part of the softmax
//   propose  a block for each beam: its best tokens of all, with their log-probabilities
//   choose   a block for each request: the next beams, and the hypotheses (sequences that have ended)
//   reorder  histories follow their parents
#pragma once

#include <cmath>
#include <cstdint>

#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/ring.h"
#include "generation/decoder/words.h"

namespace attngen::beam_search {

constexpr int kThreads = 256;
constexpr int kMaxBeams = 64;
constexpr int kMaxProposals = 2 * kMaxBeams;  // of one beam: enough to go on even if half of them end
constexpr int kLogitsPerThread = 32;          // in registers
constexpr int kSliceLogits = kThreads * kLogitsPerThread;
constexpr int kReorderThreads = 128;  // each has one position of all beams in shared memory

enum Finished : uint8_t {
  kEndToken = 1,
  kStopWord = 2,
  kLength = 4,
  kDone = 7,
  kSkip = 8,
  kInvalid = 16,
  kBadValue = 32
};
enum class Format { fp32, fp16, bf16 };

// A tensor of up to three axes, false if absent. Strides count elements.
template <class T>
struct Table {
  T* data;
  int64_t strides[3];

  HOST_DEVICE explicit operator bool() const { return data; }
  HOST_DEVICE T& operator()(int i, int j = 0, int k = 0) const {
    return data[i * strides[0] + j * strides[1] + k * strides[2]];
  }
  HOST_DEVICE T at_or(int i, T absent) const { return data ? (*this)(i) : absent; }
};

struct Sequences {
  Table<int32_t> tokens, lengths;
  Table<float> cum_log_probs, log_probs;
};

struct State {
  int slots, width, max_length;
  Sequences beams, hypotheses;
  Table<int32_t> prompt_lengths, pad_tokens, hypothesis_counts;
  Table<float> length_penalty, hypothesis_scores;
  Table<uint8_t> done;

  // Values from the device are clamped, so that a bad one does no harm before it is found.
  HOST_DEVICE int length(const Sequences& of, int slot, int i) const {
    return clamp(of.lengths(slot, i), 0, max_length);
  }
  HOST_DEVICE int prompt_length(int slot) const { return clamp(prompt_lengths(slot), 0, max_length); }
  HOST_DEVICE int hypothesis_count(int slot) const {
    return clamp(hypothesis_counts.at_or(slot, 0), 0, width);
  }
  HOST_DEVICE bool is_done(int slot) const { return done.at_or(slot, 0); }

  // score = cum_log_prob / length_divisor,  where  length_divisor = (generated tokens)^length_penalty
  HOST_DEVICE float length_divisor(int slot, int length) const {
    const float penalty = length_penalty.at_or(slot, 0);
    const int generated = greater(length - prompt_length(slot), 1);
    return penalty == 0 ? 1 : penalty == 1 ? generated : float(pow(double(generated), double(penalty)));
  }
};

// What a block learns of a slice of one beam's logits, besides its best keys.
struct Slice {
  float maximum, sum;  // of exp(logit - maximum); NaN if a logit is NaN or +inf
};

// A token that a beam could take next.
struct Proposal {
  int token;
  float log_prob;
  int finished;  // what taking it would cause
};

// A row is bad by its slot. A bad request also finishes.
enum class Verdict { good, bad_row, bad_request };

// How the sequences of a request change in a step. Those that keep their tokens have a parent of -1.
struct Decision {
  struct Extension {
    int parent, token;
    float log_prob;
  };
  Verdict verdict;
  int position;  // of the new tokens, or -1 if nothing changes
  Extension beams[kMaxBeams], hypotheses[kMaxBeams];
};

struct Step {
  State state;
  const char* logits;
  int64_t logits_stride;  // in elements
  Format format;
  int rows, vocab, end_token_count;
  bool keep_scale, trtllm_rules;
  Table<int32_t> slots, out, parents, end_tokens, max_lengths, early_stopping;
  Table<uint8_t> finished;
  Table<float> diversity_rate, worst_scores;
  decoder::WordLists stop_words;
  Table<int32_t> indirection, next_indirection;
  int cache_slots;
  Ring ring;
  Table<int32_t> tree_tokens, tree_parents;
  Table<float> tree_log_probs;

  int slice_count, proposal_count, reorder_blocks;  // for each beam, beam and row
  // In the workspace.
  uint64_t* slice_keys;  // [rows, beams, slice_count, proposal_count]
  Slice* slices;         // [rows, beams, slice_count]
  Proposal* proposals;   // [rows, beams, proposal_count]
  Decision* decisions;   // [rows]

  Alarm alarm{};

  // Negative if the row has none.
  HOST_DEVICE int slot_of(int row) const {
    const int slot = slots.at_or(row, row);
    return slot < state.slots ? slot : -1;
  }
  HOST_DEVICE int limit(int slot) const {
    return clamp(max_lengths.at_or(slot, state.max_length), 0, state.max_length);
  }
  HOST_DEVICE bool reads_logits(int slot, int beam) const {
    return slot >= 0 && !finished(slot, beam) && state.beams.cum_log_probs(slot, beam) > -INFINITY;
  }
};

// The newest token up to `position` that a cache slot holds, or a later one if it holds none yet.
HOST_DEVICE int newest_token_in(int cache_slot, int position, const Ring& ring) {
  if (ring.cycle.value == 0 || cache_slot < ring.kept || cache_slot > position) return cache_slot;
  return position - ring.cycle.remainder(position - cache_slot);
}

struct Gather {
  State state;
  Sequences out;
  Table<float> scores;
  Table<uint8_t> finished;
  Alarm alarm{};
};

struct Trace {
  int slots, width, max_length;
  Table<int32_t> tree_tokens, tree_parents, lengths, tokens;
  Table<float> tree_log_probs, log_probs;
  Table<uint8_t> finished;
  Alarm alarm{};
};

struct WordCollection {
  int slots, width, beams;
  Table<int64_t> addresses;
  Table<int32_t> widths, out;
  Table<uint8_t> finished;
  Alarm alarm{};
};

}  // namespace attngen::beam_search
