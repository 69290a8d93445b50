#include "attention/planned_call.h"

#include <algorithm>

#include "attention/agenda/staging.h"
#include "attention/slices.h"

namespace attngen::attention {
namespace {

// With one request, or requests of one length, the host knows nearly as much, and saves a launch. A V in
// slices is neither split nor attended beside decode.
bool has_much_to_plan(const Problem& problem, const prefill::Launch& prefill) {
  constexpr int kFewestParts = 8;
  return problem.cu_seqlens_q && problem.head_dim.v <= prefill.kernel().tiles.dim_v &&
         (problem.batch > 1 || prefill.most_parts() >= kFewestParts);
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
  shares_the_card_ = decode && prompts_ && problem.head_dim.v <= decode->kernel().tiles.dim_v &&
                     prompts_->can_share_the_card();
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
    prefixes_->plan_groups(whole, call);
  }
  if (prompts_) {
    company.teams = prompts_->plan(whole, rival, company.members, call);
    prompts_->attend(whole, call);
  }
  if (rival || prefixes_) {
    const decode::Params params = decode_->params_for(whole, company, call);
    decode_->attend(params, call);
    if (rival) prompts_->relieve_the_rival(whole, call);
    if (prefixes_) prefixes_->attend(whole, call);
    decode_->combine(params, call);
  } else if (decode_) {
    run_slices(*decode_, problem, call, company);
  }
  if (prompts_) prompts_->combine(whole, {}, call);
  if (prefixes_) prefixes_->combine(whole, call);
}

}  // namespace attngen::attention
