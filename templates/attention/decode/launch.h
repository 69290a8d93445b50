#pragma once

#include <optional>

#include "attention/decode/params.h"
#include "host/call.h"

namespace attngen::decode {

// The decode kernel's share of a call: all requests with at most `decoded_tokens()` queries.
class Launch {
 public:
  // Empty if no request can be short enough, or if the library has no decode kernel for the call.
  static std::optional<Launch> plan(const Problem& problem, const Target& target);

  const Kernel& kernel() const { return *kernel_; }
  int decoded_tokens() const { return params_.schedule.decoded_tokens; }
  bool takes_every_request() const { return takes_every_request_; }
  size_t workspace_bytes() const;
  // `slice` is the planned problem, or one that differs only in its channels of V.
  void run(const Problem& slice, const Call& call) const;

 private:
  Launch(const Problem& problem, const Target& target, const Kernel& kernel, int decoded_tokens);

  bool may_split() const {
    return params_.schedule.blocks_per_tile.value != 1 && !params_.schedule.is_clustered;
  }
  size_t opened_bytes() const;
  size_t partial_rows() const;

  const Kernel* kernel_;
  bool takes_every_request_;
  Params params_{};  // less the problem and the workspace
};

}  // namespace attngen::decode
