#pragma once

#include "attention/prefill/schedule.h"
#include "host/call.h"

namespace attngen::prefill {

bool can_split_keys(const Problem& problem, const Target& target);

// The prefill kernel's share of a call: all requests with more than `decoded_tokens` queries.
class Launch {
 public:
  // Throws if the library has no kernel for the call.
  Launch(const Problem& problem, const Target& target, int decoded_tokens);

  const Kernel& kernel() const { return kernel_; }
  size_t workspace_bytes() const { return carried_bytes_ + layout_.end; }
  // With less than `workspace_bytes`, keys are not split.
  size_t least_workspace_bytes() const { return carried_bytes_ + sizeof *schedule_.tickets; }
  // `slice` is the planned problem, or one that differs only in its channels of V.
  void run(const Problem& slice, const Call& call) const;

 private:
  // Offsets in the workspace, after any carried sums. The counter of tickets comes first, and then the counts
  // of parts.
  struct WorkspaceLayout {
    size_t tiles, results, end;
  };

  const Kernel& kernel_;
  Schedule schedule_{};
  int64_t most_tiles_;
  int parts_ = 1;
  size_t carried_bytes_ = 0;
  WorkspaceLayout layout_{0, 0, sizeof *schedule_.tickets};
};

}  // namespace attngen::prefill
