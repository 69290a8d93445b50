// What a prefill kernel is to do, where that is worked out on the device: see attention/agenda/planner.cuh.
#pragma once

#include "attention/prefill/parts.h"

namespace attngen::prefill {

// A strip is the tiles of one pack of heads in one sequence. Strips are numbered through the whole batch.
struct Strips {
  int first, count;
  int tiles;  // of each
};

// A copy of a request's keys in use, and of their values: one head after another, as rows of the workspace.
struct StagedKeys {
  int first_kv_head, kv_heads;
  int first_key, keys;
  int first_row;
  int first_batch, end_batch;  // of kStagedKeys keys, counted through all jobs
  int has_bad_page;

  // The row that key 0 of the head would have.
  HOST_DEVICE int origin(int kv_head) const {
    return first_row + (kv_head - first_kv_head) * keys - first_key;
  }
};

constexpr int kStagedKeys = 32;

// Some or all heads of one request. Its first tiles take a ticket each, and the others one for each part.
struct Job {
  int first_ticket, end_ticket;
  Strips strips;
  int whole_tiles, parts;
  int first_split, first_result;
  int request;
  StagedKeys staged;

  HOST_DEVICE Cut cut_of(int ticket) const {
    const int past_whole = ticket - first_ticket - whole_tiles;
    if (past_whole < 0) return {ticket - first_ticket};
    const int split = uint32_t(past_whole) / parts;
    return {whole_tiles + split, past_whole - split * parts, parts, first_split + split,
            first_result + past_whole};
  }
};

struct Agenda {
  uint32_t next_tickets[2];  // for each slice of V
  int tickets;
  int blocks;  // the others end at once, and leave their multiprocessors to the decode kernel
  int jobs;    // which follow in memory, longest tiles first
  SplitTile* splits;
  float* results;

  HOST_DEVICE Job& job(int index) { return reinterpret_cast<Job*>(this + 1)[index]; }
};

#ifdef __CUDACC__
// The first job from `first` on for which `holds`, of which there must be one. One whole warp calls this.
template <class Holds>
DEVICE int job_holding(Agenda& agenda, int first, Holds holds) {
  NO_UNROLL
  for (;; first += 32) {
    const int index = first + threadIdx.x % 32;
    if (const unsigned found = __ballot_sync(~0u, index < agenda.jobs && holds(agenda.job(index))))
      return first + __ffs(found) - 1;
  }
}
#endif

}  // namespace attngen::prefill
