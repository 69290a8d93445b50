#pragma once

#include "attention/prefill/schedule.h"
#include "attention/prefill/sharing/plan.h"
#include "generated/keys.h"
#include "host/call.h"

namespace attngen::prefill {

inline int tile_blocks(const Tiles& tiles) { return tiles.is_paired ? 2 : 1; }

Key key_of(const Problem& problem);
const Kernel& kernel_for(const Problem& problem, const Target& target);  // or throws
bool can_split_keys(const Problem& problem, const Target& target);

// See Schedule.
struct Following {
  Agenda* agenda;
  float* carried;
  bool keeps_parts, is_late;
  int slice = 0;  // of V
};

// The prefill kernel's share of a call: all requests with more than `decoded_tokens` queries.
class Launch {
 public:
  Launch(const Problem& problem, const Kernel& kernel, const Target& target, int decoded_tokens);

  const Kernel& kernel() const { return kernel_; }
  const Schedule& schedule() const { return schedule_; }
  size_t workspace_bytes() const { return carried_bytes_ + layout_.end; }
  // With less than `workspace_bytes`, keys are not split.
  size_t least_workspace_bytes() const { return carried_bytes_ + sizeof *schedule_.tickets; }
  // `slice` is the planned problem, or one that differs only in its channels of V.
  void run(const Problem& slice, const Call& call) const;

  // Bounds on what an agenda may ask.
  int64_t most_tiles() const { return most_tiles_; }
  int most_parts() const { return most_parts_; }
  int most_blocks() const { return most_blocks_; }
  size_t most_carried_floats() const { return most_blocks_ * carried_floats_; }
  // Takes its tiles from an agenda that an earlier kernel writes, and uses no workspace of its own.
  void follow(const Following& following, const Problem& problem, const Call& call) const;

 private:
  // Offsets in the workspace, after any carried sums. The counter of tickets comes first.
  struct WorkspaceLayout {
    size_t splits, results, end;
  };

  void run_own_tiles(const Problem& slice, const Call& call) const;
  void run_shared_tiles(const Problem& problem, const Call& call) const;
  void launch(const Schedule& schedule, const Problem& problem, const Call& call) const;

  const Kernel& kernel_;
  Schedule schedule_{};
  sharing::Plan sharing_{};
  int64_t most_tiles_;
  int parts_ = 1, most_parts_ = 1, most_blocks_;
  size_t carried_floats_ = 0;  // for each block
  size_t carried_bytes_ = 0;
  WorkspaceLayout layout_{0, 0, sizeof *schedule_.tickets};
};

}  // namespace attngen::prefill
