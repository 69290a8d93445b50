#include "attention/planned_call.h"

#include <algorithm>

#include "attention/agenda/staging.h"
#include "attention/slices.h"

namespace attngen::attention {
namespace {

// With one request, or requests of one length, the host knows nearly as much, and saves a launch.
bool has_much_to_plan(const Problem& problem, const prefill::Launch& prefill) {
  constexpr int kFewestParts = 8;
  return problem.cu_seqlens_q && (problem.batch > 1 || prefill.most_parts() >= kFewestParts);
}

}  // namespace

PlannedCall::PlannedCall(const Problem& problem, const std::optional<prefill::Launch>& prefill,
                         const std::optional<decode::Launch>& decode, const Target& target, bool may_stage) {
  if (prefill ? !agenda::Launch::is_possible(problem, *prefill, target) : !problem.shared_prefixes.data)
    return;
  if (decode) {
    // Its workspace comes first.
    decode_ = decode->laid_end_to_end(slice_of(problem, 0, kSliceChannels), target);
    Reserved<char> of_decode;
    layout_.reserve(of_decode, decode_->workspace_bytes());
    if (auto prefixes = shared::Launch::plan(problem, *decode_, target, layout_))
      prefixes_.emplace(*prefixes);
  }
  if (prefill) {
    const auto staged = may_stage ? agenda::staged_prefill(problem, *prefill, target) : std::nullopt;
    if (staged || prefixes_ || has_much_to_plan(problem, *prefill))
      prompts_.emplace(problem, *prefill, staged, target, layout_);
  }
  shares_the_card_ = decode && !is_empty() && problem.head_dim.v <= decode->kernel().tiles.dim_v &&
                     (prompts_ ? *prompts_ : prefixes_->agenda()).can_share_the_card();
}

Plan PlannedCall::plan() const {
  Plan plan{workspace_bytes()};
  const auto add = [&](const Kernel& kernel) {
    if (!std::count(plan.kernels, plan.kernels + plan.kernel_count, &kernel)) plan.add(kernel);
  };
  const auto add_prefill = [&](const agenda::Launch& launch) {
    add(launch.kernel()), add(launch.direct().kernel());
    if (launch.staged()) add(launch.staged()->kernel());
  };
  if (prefixes_) add(prefixes_->kernel()), add_prefill(prefixes_->agenda());
  if (prompts_) add_prefill(*prompts_);
  if (decode_) add(decode_->kernel());
  return plan;
}

void PlannedCall::run(const Problem& problem, const Call& call) const {
  const Problem whole = for_launch(problem, 0, problem.head_dim.v, call);
  const decode::Launch* rival = shares_the_card_ ? &*decode_ : nullptr;
  decode::Company company{};
  if (prefixes_) {
    company.members = prefixes_->members(call);
    company.own_results = prefixes_->own_results(call);
    company.teams = prefixes_->start(whole, prompts_ ? nullptr : rival, call);
  }
  if (prompts_) company.teams = prompts_->start(whole, rival, whole, company.members, call);
  if (rival && prompts_) {
    const decode::Params params = rival->params_for(whole, company, call);
    rival->attend(params, call);
    prompts_->relieve_the_rival(whole, call);
    rival->combine(params, call);
  } else if (decode_) {
    run_slices(*decode_, problem, call, company);
  }
  if (prompts_) prompts_->combine(whole, {}, call);
  if (prefixes_) prefixes_->combine(whole, call);
}

}  // namespace attngen::attention
