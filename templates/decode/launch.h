#pragma once

#include <optional>

#include "decode/params.h"
#include "host/call.h"

namespace attngen::decode {

// The decode kernel's share of a call: all requests with at most `decoded_tokens()` queries.
class Launch {
 public:
  // Empty if no request can be short enough, or if the library has no decode kernel for the call.
  static std::optional<Launch> plan(const Problem& problem, const Target& target);

  const Kernel& kernel() const { return *kernel_; }
  int decoded_tokens() const { return params_.schedule.decoded_tokens; }
  bool takes_every_request() const { return decoded_tokens() >= params_.problem.max_seqlen_q; }
  size_t workspace_bytes() const;
  void run(const Call& call) const;

 private:
  Launch(const Problem& problem, const Target& target, const Kernel& kernel, int decoded_tokens);

  bool may_split() const { return params_.schedule.blocks_per_lane != 1; }
  size_t opened_bytes() const;
  size_t partial_rows() const;

  const Kernel* kernel_;
  Params params_{};
};

}  // namespace attngen::decode
