// Checks and launches the backward pass of merge.
#include <vector>

#include "attention/merge/checks.h"
#include "attention/training.h"
#include "generated/arguments/merge_backward.h"
#include "generated/keys.h"
#include "host/driver.h"

namespace attngen::merge::backward {
namespace {

BackwardProblem check(const declared::MergeBackward& in) {
  const attngen_merge_backward_params& params = in.params;
  check_count(params.count);
  require(params.outs && params.lses && params.grad_outs && params.grad_lses,
          "outs, lses, grad_outs and grad_lses must point to count tensors, got null");
  const Geometry geometry{in.grad_out.leading_shape(in.grad_out.ndim() - 1), in.grad_out.size(-1), false};
  BackwardProblem problem{};
  problem.tensor_count = params.count;
  std::vector<Tensor> read{in.grad_out, in.grad_lse}, written;
  for (int i = 0; i < params.count; ++i) {
    const Tensor outs = in.read.required("each of outs", params.outs[i]);
    const Tensor lses = in.read.required("each of lses", params.lses[i]);
    const Tensor grad_outs = in.read.required("each of grad_outs", params.grad_outs[i]);
    const Tensor grad_lses = in.read.required("each of grad_lses", params.grad_lses[i]);
    problem.partial[i] = geometry.check(outs, lses, params.stacked);
    grad_outs.require_shape(outs.shape(), "as its part of outs is");
    problem.of_partial[i] = geometry.check(grad_outs, grad_lses, params.stacked);
    read.push_back(outs), read.push_back(lses);
    written.push_back(grad_outs), written.push_back(grad_lses);
  }
  for (const Tensor& gradient : written) {
    gradient.require_writable();
    for (const Tensor& other : read) require_apart(gradient, other);
    read.push_back(gradient);
  }
  check_rows(in.grad_out, problem);
  problem.of_merged = geometry.check(in.grad_out, in.grad_lse, false);
  return problem;
}

const Kernel& kernel_for(const Target& target) {
  return attention::require_training_kernel("The gradient of a merge", merge_gradients::Key{}, target);
}

Plan plan(const BackwardProblem& problem, const Target& target) {
  return single_launch(kernel_for(target), problem.rows > 0);
}

void launch(const BackwardProblem& problem, const Call& call) {
  driver::launch(kernel_for(call.target), {block_count(problem), kThreads, 0}, &problem, call);
}

}  // namespace
}  // namespace attngen::merge::backward

ATTNGEN_ENTRIES(merge_backward, merge::backward::check, merge::backward::plan, merge::backward::launch)
