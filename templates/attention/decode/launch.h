#pragma once

#include <optional>

#include "attention/decode/params.h"
#include "host/call.h"

namespace attngen::decode {

// What the kernels before it leave to the decode kernel. Any of it needs tiles that are laid end to end.
struct Company {
  const int* teams;  // its share of the card, beside the prefill kernel that was launched last
  const shared::Member* members;
  shared::OwnResults own_results;
};

// The decode kernel's share of a call: all requests with at most the schedule's `decoded_tokens`.
class Launch {
 public:
  // Empty if no request can be short enough, or if the library has no decode kernel for the call.
  static std::optional<Launch> plan(const Problem& problem, const Target& target);

  Launch laid_end_to_end(const Problem& problem, const Target& target) const {
    return {problem, target, *kernel_, usual_tokens_, /*has_company=*/true};
  }

  const Kernel& kernel() const { return *kernel_; }
  const Schedule& schedule() const { return params_.schedule; }
  int usual_tokens() const { return usual_tokens_; }  // the most of a request that keeps to max_seqlen_q
  bool takes_every_request() const { return takes_every_request_; }
  size_t workspace_bytes() const;
  // `slice` is the planned problem, or one that differs only in its channels of V.
  void run(const Problem& slice, const Call& call, const Company& company) const;
  // The same in its steps, for a launch that must come between the two kernels.
  Params params_for(const Problem& slice, const Company& company, const Call& call) const;
  void attend(const Params& params, const Call& call) const;
  void combine(const Params& params, const Call& call) const;

 private:
  Launch(const Problem& problem, const Target& target, const Kernel& kernel, int decoded_tokens,
         bool has_company);

  bool may_split() const {
    return params_.schedule.blocks_per_tile.value != 1 && !params_.schedule.is_clustered;
  }
  size_t continued_bytes() const;
  size_t partial_rows() const;

  const Kernel* kernel_;
  int usual_tokens_;
  bool takes_every_request_;
  Params params_{};  // less the problem and the workspace
};

}  // namespace attngen::decode
