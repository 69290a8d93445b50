#include "cache/append_kv/checks.h"

#include <algorithm>
#include <iterator>

namespace attngen::append_kv {
namespace {

constexpr int kMaxDim = kMaxChunks * Chunk::kChannels;
constexpr int kMaxHeads = 1 << 20;

AngleTable view_of(const Tensor& table) { return {table.data(), table.byte_stride(0), table.byte_stride(1)}; }

bool has_aligned_float4s(const AngleTable& table) {
  return table.frequency_stride == sizeof(float) &&
         (uintptr_t(table.data) | table.position_stride) % sizeof(Chunk) == 0;
}

}  // namespace

Rows Tokens::rows_of(const Tensor& other, int skipped) const {
  if (!other) return {};
  return {other.data(), is_ragged ? 0 : other.byte_stride(skipped), other.byte_stride(skipped + axes() - 1),
          skipped ? other.byte_stride(0) : 0};
}

TokenIndices Tokens::indices_of(const Tensor& indices) const {
  return {rows_of(indices, indices.ndim() - axes()), indices.dtype() == ATTNGEN_INT64};
}

Problem check_tokens(const Tokens& tokens) {
  const Tensor& tensor = tokens.tensor;
  Problem problem{};
  problem.dtype = activation_dtype(tensor);
  problem.batch = tokens.is_ragged ? 1 : tensor.size(0);
  problem.tokens_are_requests = tokens.is_ragged;
  const int count = tensor.size(tokens.axes() - 1);
  const int64_t rows = int64_t{problem.batch} * count;
  require(rows <= INT_MAX - kWarps, tensor.name(), " must have at most ", INT_MAX - kWarps, " tokens, got ",
          rows, kLimit);
  problem.rows = int(rows);
  problem.tokens = Divisor::of(std::max(count, 1));
  return problem;
}

Transfer check_source(const Tensor& source, int dim_multiple) {
  const int heads = source.size(-2), dim = source.size(-1);
  require(0 < dim && dim <= kMaxDim && dim % dim_multiple == 0, source.name(),
          " must have a head size that is a multiple of ", dim_multiple, " up to ", kMaxDim, ", got ", dim,
          kLimit);
  require(heads <= kMaxHeads, source.name(), " must have at most ", kMaxHeads, " heads, got ", heads, kLimit);
  Transfer transfer{};
  transfer.source = source.rows(/*ragged=*/source.ndim() == 3);
  transfer.heads = heads;
  transfer.chunks = Divisor::of(dim / Chunk::kChannels);
  return transfer;
}

Transfer check_rotated(const Tensor& source, const Tensor& out) {
  Transfer transfer = check_source(source, Chunk::kChannels);
  transfer.destination = out ? out.rows(/*ragged=*/out.ndim() == 3) : transfer.source;
  transfer.rotates = true;
  return transfer;
}

Rope check_tables(const Tensor& cos, const Tensor& sin, bool interleaved, int dim) {
  if (cos.empty() || cos.size(1) > dim / 2)
    refuse("rope's cos must have a position and from 1 to ", dim / 2, " frequencies, got shape ",
           cos.shape());
  Rope rope{};
  rope.cos = view_of(cos);
  rope.sin = view_of(sin);
  rope.length = cos.size(0);
  rope.frequencies = cos.size(1);
  rope.is_float32 = cos.dtype() == ATTNGEN_FP32;
  rope.interleaved = interleaved;
  rope.sections = {rope.frequencies, 0, 0, false};
  const int frequencies_per_chunk = interleaved ? Chunk::kChannels / 2 : Chunk::kChannels;
  rope.takes_wide_loads = rope.is_float32 && has_aligned_float4s(rope.cos) && has_aligned_float4s(rope.sin) &&
                          rope.frequencies % frequencies_per_chunk == 0;
  return rope;
}

Problem with_groups(Problem problem) {
  const auto is_wide = [](const Transfer& transfer) { return transfer.chunks.value > kWarpLanes; };
  problem.spans = std::any_of(problem.transfers, std::end(problem.transfers), is_wide) ? kWideSpans : 1;
  for (Transfer& transfer : problem.transfers) {
    transfer.first_group = problem.groups;
    if (transfer.heads == 0) continue;
    transfer.heads_per_pass = problem.spans * kWarpLanes / transfer.chunks.value;
    problem.groups += ceil_div(transfer.heads, transfer.heads_per_pass * (kPasses / problem.spans));
  }
  return problem;
}

}  // namespace attngen::append_kv
