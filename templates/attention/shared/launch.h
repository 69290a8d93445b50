#pragma once

#include "attention/agenda/launch.h"
#include "attention/shared/params.h"

namespace attngen::shared {

using attention::Problem;

// The prefill over a call's shared prefixes: see members.h.
class Launch {
 public:
  // Empty if no group could gain, or if the library lacks a kernel for it.
  static std::optional<Launch> plan(const Problem& problem, const decode::Launch& decode,
                                    const Target& target, attention::WorkspaceLayout& layout);

  const Kernel& kernel() const { return *kernel_; }
  const agenda::Launch& agenda() const { return *agenda_; }

  // For the decode kernel.
  const Member* members(const Call& call) const { return members_.in(call); }
  OwnResults own_results(const Call& call) const { return {own_.in(call), heads_, channels_}; }

  // In this order, with the decode kernel after the first. Most steps share nothing, and then it is little
  // delayed.
  void plan_groups(const Problem& problem, const Call& call) const;
  void attend(const Problem& problem, const Call& call) const;
  void combine(const Problem& problem, const Call& call) const;

 private:
  Launch(const Problem& problem, const Problem& groups, const prefill::Launch& prefill,
         const decode::Launch& decode, const Target& target, attention::WorkspaceLayout& layout);
  Problem placed_groups(const Problem& problem, const Call& call) const;

  const Kernel* kernel_;
  std::optional<agenda::Launch> agenda_;
  int decoded_tokens_, most_tokens_, most_strip_tiles_;
  int heads_, channels_;

  attention::Reserved<Member> members_;
  attention::Reserved<Origin> origins_;
  attention::Reserved<int32_t> cu_seqlens_q_, kv_lens_;
  attention::Reserved<char> q_;
  attention::Reserved<float> own_;
};

}  // namespace attngen::shared
