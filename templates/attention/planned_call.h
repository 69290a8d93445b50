// A call over a paged cache whose work is laid out on the device, from its lengths.
#pragma once

#include "attention/shared/launch.h"

namespace attngen::attention {

// The launches go: the shared prefixes, the prompts, decode, and what combines the first two. Decode runs
// beside whichever is just before it.
class PlannedCall {
 public:
  // It is empty if the call would gain nothing by it. `prefill` and `decode` are how it would run otherwise.
  PlannedCall(const Problem& problem, const std::optional<prefill::Launch>& prefill,
              const std::optional<decode::Launch>& decode, const Target& target, bool may_stage);

  bool is_empty() const { return !prompts_ && !prefixes_; }
  size_t workspace_bytes() const { return layout_.bytes(); }
  Plan plan() const;
  void run(const Problem& problem, const Call& call) const;

 private:
  std::optional<agenda::Launch> prompts_;
  std::optional<shared::Launch> prefixes_;
  std::optional<decode::Launch> decode_;
  bool shares_the_card_ = false;
  WorkspaceLayout layout_;
};

}  // namespace attngen::attention
