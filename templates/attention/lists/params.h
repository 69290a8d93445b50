// What the kernels for lists of key blocks are launched with.
#pragma once

#include "attention/parts/sorted_lists.h"

namespace attngen::lists {

using attention::KeySpan;
using attention::Problem;
using attention::Sequence;
using attention::Tile;

constexpr int kSortThreads = 1024;

// For lists of each sequence. It writes `problem.sorted_lists`.
struct SortParams {
  Problem problem;
  int decoded_tokens;  // requests of up to this many tokens are left out
};

// The rest is for lists of each query. An *entry* is one place in one list, and gets a partial result for
// each head of the KV head's group. A *pass* takes some KV heads and a window of the batch's tokens.
constexpr int kThreads = 256;
constexpr int kMostChannels = 128, kMostBlockKeys = 128;
constexpr int kRoundRows = kThreads / 32 * 16;
constexpr int kRowThreads = kMostChannels / 8;  // of the combine kernel
constexpr int kLoadRounds = 1;                  // what loading a block of keys costs

// The entries that name one block of one request and KV head, in one window.
struct Bucket {
  int request, kv_head, block;
  int first, count;  // in the KV head's row of `entries`
  int first_round;   // among all of the pass
};

struct alignas(8) Tally {
  uint32_t rounds, buckets;
};

struct Inversion {
  Divisor length, group;  // of a list, and the query heads for each KV head
  int tokens;             // of the whole batch
  Divisor window_tokens, pass_heads;
  int window_passes;
  int channels;  // of a partial result: whole groups of 32

  Tally* tallies;   // for each pass; they start as 0
  int* owners;      // for each token, 1 more than its request; they start as 0
  int* entries;     // [kv_heads, tokens * length], sorted by bucket; each is an index among its window's
  Bucket* buckets;  // `pass_entries` for each pass
  // The partial results of one pass, a row for each KV head, entry and head of the group.
  float* totals;  // as RowTotal
  char* means;    // of the values, in 16 bits and in the order of an accumulator's registers

  HOST_DEVICE int window_entries() const { return window_tokens.value * length.value; }
  HOST_DEVICE int pass_entries() const { return pass_heads.value * window_entries(); }
  HOST_DEVICE int pass_of(int window, int kv_head) const {
    return window * window_passes + pass_heads.quotient(kv_head);
  }
  HOST_DEVICE int* entries_of(int kv_head) const {
    return entries + int64_t{kv_head} * tokens * length.value;
  }
  HOST_DEVICE Bucket* buckets_of(int pass) const { return buckets + int64_t{pass} * pass_entries(); }
  HOST_DEVICE int first_row(int kv_head) const {
    return pass_heads.remainder(kv_head) * window_entries() * group.value;
  }
  HOST_DEVICE int rounds_of(int count) const { return ceil_div(count * group.value, kRoundRows); }
};

struct Params {
  Problem problem;
  Inversion inversion;
  int window, first_kv_head;  // of the pass
  // The blocks that invert the lists of one request and KV head: teams, which take turns at the windows, and
  // whose members each take a range of the blocks of keys.
  int teams, members;
};

HOST_DEVICE const int32_t* list_of(const Problem& problem, const Sequence& sequence, int token, int kv_head) {
  return reinterpret_cast<const int32_t*>(
      problem.key_blocks.lists.at(sequence.index, sequence.q_first + token, kv_head));
}

// Entries from this number on are skipped.
HOST_DEVICE uint32_t block_count(const Problem& problem, const Sequence& sequence) {
  return problem.key_blocks.size.ceiling(sequence.kv_len);
}

// Those left of the first query's window are not.
HOST_DEVICE KeySpan keys_in_use(const Problem& problem, const Sequence& sequence, int block) {
  const int size = problem.key_blocks.size.value;
  const int earliest = attention::reach_of<attention::AnyConfig>(problem, sequence.prefix()).first;
  return {greater(block * size, earliest), lesser(block * size + size, sequence.kv_len)};
}

}  // namespace attngen::lists
