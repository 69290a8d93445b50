// Checks and launches merge.
#include <cstring>

#include "attention/merge/checks.h"
#include "generated/arguments/merge.h"
#include "generated/keys.h"
#include "host/driver.h"

namespace attngen::merge {
namespace {

constexpr const char* kAxes = "[batch, tokens, heads, dim] or [tokens, heads, dim]";

bool is_same(const Result& a, const Result& b) {
  return a.format == b.format && a.sum_offset == b.sum_offset && !std::memcmp(&a.out, &b.out, sizeof(Rows)) &&
         !std::memcmp(&a.softmax, &b.softmax, sizeof(Rows));
}

// Whether `result` is `parts`, or one of those that it stacks.
bool is_one_of(const Tensor& result, const Tensor& parts, bool is_stack) {
  if (!is_stack) return is_same_view(result, parts);
  bool is_alike = result.element_bytes() == parts.element_bytes() && result.ndim() + 1 == parts.ndim();
  for (int axis = 0; is_alike && axis < result.ndim(); ++axis)
    is_alike = result.stride(axis) == parts.stride(axis + 1);
  const int64_t offset = result.data() - parts.data(), step = parts.byte_stride(0);
  if (!is_alike || step == 0) return is_alike && offset == 0;
  if (offset < 0 || offset % step != 0 || offset / step >= parts.size(0)) return false;
  parts.require_writable();  // so that no other part has any of its bytes
  return true;
}

void require_one_or_apart(const Tensor& result, const Tensor& parts, bool is_stack, const char* name) {
  require(!overlap(result, parts) || is_one_of(result, parts, is_stack), result.name(),
          " is written, so it must be one of ", name, " or not overlap them");
}

Problem check(const declared::Merge& in) {
  const attngen_merge_params& params = in.params;
  const TensorReader& reader = in.read;
  check_count(params.count);
  require(params.outs && params.softmaxes, "outs and softmaxes must point to count tensors, got null");
  const Tensor first_out = reader.required("the first of outs", params.outs[0]);
  const Tensor first_softmax = reader.required("the first of softmaxes", params.softmaxes[0]);
  const Tensor &out = in.out, &softmax_out = in.softmax_out;

  Problem problem{};
  problem.has_stats = first_softmax.ndim() == first_out.ndim();
  const int first_axis = bool(params.stacked), ndim = first_out.ndim() - first_axis == 3 ? 3 : 4;
  first_out.require_ndim(first_axis + ndim, params.stacked ? "[parts, ..., heads, dim]" : kAxes);
  Shape shape{};
  for (int axis = -ndim; axis < 0; ++axis) shape = shape.with({first_out.size(axis)});
  check_rows(out.require_shape(shape, "[..., heads, dim]"), problem);
  const Geometry geometry{out.leading_shape(ndim - 1), out.size(-1), problem.has_stats};
  problem.tensor_count = params.count;
  for (int i = 0; i < params.count; ++i) {
    const Tensor outs = reader.required("each of outs", params.outs[i]);
    const Tensor softmaxes = reader.required("each of softmaxes", params.softmaxes[i]);
    problem.partial[i] = geometry.check(outs, softmaxes, params.stacked);
    require_one_or_apart(out, outs, params.stacked, "outs");
    require_one_or_apart(softmax_out, softmaxes, params.stacked, "softmaxes");
    require_apart(out, softmaxes);
    require_apart(softmax_out, outs);
  }
  problem.merged = geometry.check(out, softmax_out, false);
  problem.accumulates = params.count == 2 && !params.stacked && is_same(problem.partial[0], problem.merged);
  return problem;
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), problem.rows > 0);
}

void launch(const Problem& problem, const Call& call) {
  driver::launch(require_kernel(Key{}, call.target), {block_count(problem), kThreads, 0}, &problem, call);
}

}  // namespace
}  // namespace attngen::merge

ATTNGEN_ENTRIES(merge, merge::check, merge::plan, merge::launch)
