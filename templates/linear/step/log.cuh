// One head's replay log, at the start of a step.
#pragma once

#include "linear/problem.h"

namespace attngen::linear::step {

struct Log {
  int accepted = 0;       // the tokens to replay
  bool is_spent = false;  // the state takes them, and the log starts anew

  Log() = default;
  DEVICE Log(const Problem& problem, Request& request, int head, const Alarm& alarm) {
    const Replay& replay = problem.replay;
    if (request.length > replay.capacity) request.refuse(alarm, Demand::linear_replay_tokens, request.length);
    if (request.is_bad) return;
    const int64_t latest = request.read_slot == kNoSlot ? 0 : problem.batch.accepted.at(request.index);
    if (latest) {
      const int* counts = counts_of(replay, request.read_slot, head);
      const int64_t logged = int64_t{counts[0]} + counts[1];
      if (counts[0] < 0 || counts[1] < 0 || logged > replay.capacity)
        request.refuse(alarm, Demand::linear_replay_counts, logged);
      if (latest < 0 || latest > counts[1]) request.refuse(alarm, Demand::linear_accepted, latest);
      if (!request.is_bad) accepted = counts[0] + int(latest);
    }
    is_spent = request.read_slot == kNoSlot || !request.length || request.length > replay.capacity - accepted;
  }

  DEVICE int first_free() const { return is_spent ? 0 : accepted; }

  DEVICE static int* counts_of(const Replay& replay, int slot, int head) {
    return reinterpret_cast<int*>(replay.counts.address(slot, head));
  }
  DEVICE static float* row_of(const Replay& replay, int slot, int head, int token) {
    return reinterpret_cast<float*>(replay.log.address(slot, head, token));
  }
};

}  // namespace attngen::linear::step
