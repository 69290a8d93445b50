#pragma once

#include "host/call.h"
#include "prefill/schedule.h"

namespace attngen::prefill {

// The prefill kernel's share of a call: all requests with more than `decoded_tokens` queries.
class Launch {
 public:
  // Throws if the library has no kernel for the call.
  Launch(const Problem& problem, const Target& target, int decoded_tokens);

  const Kernel& kernel() const { return kernel_; }
  size_t workspace_bytes() const { return sizeof *schedule_.tickets; }
  // `slice` is the planned problem, or one that differs only in its channels of V.
  void run(const Problem& slice, const Call& call) const;

 private:
  const Kernel& kernel_;
  Schedule schedule_{};
  int64_t most_tiles_;
};

}  // namespace attngen::prefill
