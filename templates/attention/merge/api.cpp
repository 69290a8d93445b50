// Checks and launches merge.
#include <algorithm>
#include <climits>
#include <cstring>

#include "attention/merge/problem.h"
#include "generated/arguments/merge.h"
#include "generated/keys.h"
#include "host/driver.h"

namespace attngen::merge {
namespace {

constexpr const char* kAxes = "[batch, tokens, heads, dim] or [tokens, heads, dim]";

Format format_of(const Tensor& out) {
  out.require_dtype({ATTNGEN_FP16, ATTNGEN_BF16, ATTNGEN_FP32});
  if (out.dtype() == ATTNGEN_FP32) return Format::fp32;
  return out.dtype() == ATTNGEN_FP16 ? Format::fp16 : Format::bf16;
}

// The shape of one result, and the ways to read a tensor that holds one or a stack of them.
struct Geometry {
  Shape row_shape;  // [tokens, heads] or [batch, tokens, heads]
  int dim;
  bool has_stats;

  Result check(const Tensor& out, const Tensor& softmax, bool is_stack) const {
    const Format format = format_of(out);
    Shape shape = is_stack ? Shape{out.ndim() ? out.size(0) : 1} : Shape{};
    for (int axis = 0; axis < row_shape.ndim; ++axis) shape = shape.with({row_shape.sizes[axis]});
    out.require_shape(shape.with({dim}), "[..., heads, dim]").require_rows();
    softmax.require_dtype({ATTNGEN_FP32})
        .require_shape(has_stats ? shape.with({2}) : shape, has_stats ? "[..., heads, 2]" : "[..., heads]");

    Result result{format, rows_of(out, is_stack), rows_of(softmax, is_stack), 0, 0, 0, 1};
    if (has_stats) result.sum_offset = softmax.byte_stride(-1);
    if (is_stack) {
      result.parts = out.size(0);
      require(result.parts > 0, out.name(), " must have at least one part, got none");
      result.out_part_stride = out.byte_stride(0);
      result.softmax_part_stride = softmax.byte_stride(0);
    }
    return result;
  }

  Rows rows_of(const Tensor& tensor, bool is_stack) const {
    const int head_axis = is_stack + row_shape.ndim - 1;
    return {tensor.data(), row_shape.ndim == 3 ? tensor.byte_stride(head_axis - 2) : 0,
            tensor.byte_stride(head_axis - 1), tensor.byte_stride(head_axis)};
  }
};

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

void check_rows(const Tensor& out, Problem& problem) {
  const int dim = out.size(-1);
  require(dim > 0 && dim % Chunk::kChannels == 0,
          "outs must have a head size that is a positive multiple of ", Chunk::kChannels, ", got ", dim,
          kLimit);
  // Being writable, it has fewer elements than an int64 can count.
  const int64_t rows =
      out.empty() ? 0 : int64_t{out.ndim() == 3 ? 1 : out.size(0)} * out.size(-3) * out.size(-2);
  require(rows <= INT_MAX, "out must have under 2^31 rows, got ", rows, kLimit);
  problem.rows = int(rows);
  problem.tokens = Divisor::of(std::max(out.size(-3), 1));
  problem.heads = Divisor::of(std::max(out.size(-2), 1));
  problem.chunks = dim / Chunk::kChannels;
  while ((1 << problem.lane_bits) < std::min(problem.chunks, kWarpLanes)) ++problem.lane_bits;
}

Problem check(const declared::Merge& in) {
  const attngen_merge_params& params = in.params;
  const TensorReader& reader = in.read;
  require(0 < params.count && params.count <= kMaxTensors, "count must be from 1 to ", kMaxTensors, ", got ",
          params.count, ": stack further parts in one tensor");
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
  const unsigned blocks = ceil_div<int64_t>(int64_t{problem.rows} << problem.lane_bits, kThreads);
  driver::launch(require_kernel(Key{}, call.target), {blocks, kThreads, 0}, &problem, call);
}

}  // namespace
}  // namespace attngen::merge

ATTNGEN_ENTRIES(merge, merge::check, merge::plan, merge::launch)
