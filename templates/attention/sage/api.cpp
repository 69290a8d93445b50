// Checks and launches sage_quantize.
#include <climits>
#include <iterator>

#include "attention/sage/problem.h"
#include "attngen/sage_quantize.h"
#include "generated/keys.h"
#include "host/checks/overlap.h"
#include "host/driver.h"
#include "host/entry.h"

namespace attngen::sage_quantize {
namespace {

constexpr int64_t kAny = Shape::kAny;
constexpr int kValueBlockTokens = 64;
constexpr int kPartTokens = 256, kMaxParts = 64;
constexpr int kRowsPerThread = 8;

struct Problem {
  Job q, k, v;
  bool smooth_k;
};

int outer_size(const Job& job) { return job.sequences.offsets ? 1 : job.sequences.batch; }

size_t row_bytes(const Job& job) { return size_t(job.sequences.batch) * job.heads * job.dim * sizeof(float); }

Sequences sequences_of(const Tensor& x, int batch, const Tensor& offsets) {
  if (offsets) {
    x.require_ndim(3, "[tokens, heads, dim] with offsets");
  } else {
    x.require_shape({batch, kAny, kAny, kAny}, "[batch, tokens, heads, dim]");
  }
  require(x.size(-3) < kMaxTokens, x.name(), " must span fewer than 2^29 tokens, got ", x.size(-3), kLimit);
  return {batch, x.size(-3), offsets.indices({int64_t{batch} + 1}, "[batch + 1]"), nullptr, nullptr, false};
}

Job job_for(const Tensor& x, const Tensor& out, const Sequences& sequences, int block_tokens) {
  Job job{};
  job.is_fp16 = activation_dtype(x) == Dtype::fp16;
  job.to_int8 = out.dtype() == ATTNGEN_INT8;
  job.sequences = sequences;
  job.heads = x.size(-2);
  job.dim = x.size(-1);
  require(0 < job.dim && job.dim <= kMaxHeadDim && job.dim % 16 == 0, x.name(),
          " must have a head size that is a multiple of 16, up to ", kMaxHeadDim, ", got ", job.dim, kLimit);
  while ((Chunk::kChannels << job.lane_bits) < job.dim) ++job.lane_bits;
  job.x = x.require_rows().rows(sequences.offsets);
  job.out = out.require_shape(x.shape(), "[..., heads, dim]")
                .require_rows()
                .require_writable()
                .rows(sequences.offsets);

  require(block_tokens > 0, "block_size must be at least 1 for ", x.name(), ", got ", block_tokens);
  job.block_tokens = lesser(block_tokens, kMaxTokens);
  job.blocks = ceil_div(sequences.tokens, job.block_tokens);
  const int usual_length = sequences.tokens / (sequences.offsets ? greater(sequences.batch, 1) : 1);
  job.parts = clamp(usual_length / kPartTokens, 1, kMaxParts);
  const int64_t rows = greater<int64_t>(int64_t{outer_size(job)} * sequences.tokens, sequences.batch);
  require(rows <= INT_MAX / greater(job.heads, 1), x.name(), " must have fewer than 2^31 rows, got ", rows,
          " times ", job.heads, kLimit);
  return job;
}

Table table_of(const Tensor& scales, const Shape& shape, const char* axes, int alignment) {
  scales.require_dtype({ATTNGEN_FP32}).require_shape(shape, axes).require_rows(alignment).require_writable();
  return {scales.data<float>(), shape.ndim == 3 ? scales.stride(0) : 0, scales.stride(-2)};
}

Job by_token_block(const Tensor& x, const Tensor& out, const Tensor& scales, const Sequences& sequences,
                   int block_tokens) {
  Job job = job_for(x, out, sequences, block_tokens);
  job.token_scales = sequences.offsets ? table_of(scales, {job.heads, sequences.tokens}, "[heads, tokens]", 4)
                                       : table_of(scales, {sequences.batch, job.heads, job.blocks},
                                                  "[batch, heads, blocks]", 4);
  return job;
}

Problem check(const attngen_sage_quantize_params& params, const TensorReader& read) {
  const Tensor q = read.required("q", params.q), k = read.required("k", params.k),
               v = read.required("v", params.v);
  const Tensor q_offsets = read.optional("cu_seqlens_q", params.cu_seqlens_q).require_ndim(1, "[batch + 1]");
  require(!q_offsets || !q_offsets.empty(), "cu_seqlens_q must hold batch + 1 offsets, got none");
  const int batch = q_offsets
                        ? q_offsets.size(0) - 1
                        : q.require_ndim(4, "[batch, tokens, heads, dim], or come with cu_seqlens_q").size(0);
  Sequences queries = sequences_of(q, batch, q_offsets);
  Sequences keys = sequences_of(k, batch, read.optional("cu_seqlens_k", params.cu_seqlens_k));
  queries.lengths = read.optional("q_lens", params.q_lens).indices({batch}, "[batch]");
  keys.starts = read.optional("kv_starts", params.kv_starts).indices({batch}, "[batch]");
  keys.lengths = read.optional("kv_lens", params.kv_lens).indices({batch}, "[batch]");
  keys.are_keys = true;
  require(k.size(-2) > 0 && q.size(-2) % k.size(-2) == 0, "k must have a number of heads that divides q's ",
          q.size(-2), ", got ", k.size(-2));
  require(k.size(-1) == q.size(-1), "k must have q's head size, ", q.size(-1), ", got ", k.size(-1));
  v.require_shape(k.leading_shape(k.ndim() - 1).with({kAny}), "[..., kv_heads, dim_v]");

  const Tensor q_out = read.required("q_out", params.q_out).require_dtype({ATTNGEN_INT8, ATTNGEN_FP8_E4M3});
  const Tensor k_out = read.required("k_out", params.k_out).require_dtype_of(q_out);
  const Tensor v_out = read.required("v_out", params.v_out).require_dtype({ATTNGEN_FP8_E4M3});
  const Tensor q_scales = read.required("sage.q", params.q_token_scales);
  const Tensor k_scales = read.required("sage.k", params.k_token_scales);
  const Tensor v_scales = read.required("sage.v", params.v_channel_scales);
  Problem problem{by_token_block(q, q_out, q_scales, queries, params.q_token_block),
                  by_token_block(k.require_dtype_of(q), k_out, k_scales, keys, params.k_token_block),
                  job_for(v.require_dtype_of(q), v_out, keys, kValueBlockTokens), params.smooth_k != 0};
  problem.v.by_channel =
      table_of(v_scales, {batch, problem.v.heads, problem.v.dim}, "[batch, kv_heads, dim_v]", 16);
  problem.v.queries = queries;

  const Tensor* results[] = {&q_out, &k_out, &v_out, &q_scales, &k_scales, &v_scales};
  for (auto result = std::begin(results); result != std::end(results); ++result) {
    require_apart(**result, q, k, v);
    for (auto earlier = results; earlier != result; ++earlier) require_apart(**result, **earlier);
  }
  return problem;
}

// K's means and their parts come first. V's parts then take their place.
size_t workspace_bytes(const Problem& problem) {
  return greater(problem.smooth_k ? row_bytes(problem.k) * (problem.k.parts + 1) : 0,
                 row_bytes(problem.v) * problem.v.parts);
}

Plan plan(const Problem& problem, const Target& target) {
  return single_launch(require_kernel(Key{}, target), /*has_work=*/true, workspace_bytes(problem));
}

void launch(const Problem& problem, const Call& call) {
  const Kernel& kernel = require_kernel(Key{}, call.target);
  call.require_workspace(workspace_bytes(problem));
  const auto measure = [&](Job job, size_t partial_offset) {
    job.partial = reinterpret_cast<float*>(static_cast<char*>(call.workspace) + partial_offset);
    job.alarm = call.alarm;
    const unsigned rows = job.sequences.batch * job.heads;
    driver::launch(kernel, {rows * job.parts, kThreads, 0, "_measure"}, &job, call);
    driver::launch(kernel, {rows, job.dim, 0, "_join"}, &job, call);
  };
  const auto convert = [&](const Job& job) {
    const int wanted = lesser(ceil_div(job.block_tokens, kRowsPerThread), kThreads) << job.lane_bits;
    const unsigned blocks = outer_size(job) * job.blocks * job.heads;
    driver::launch(
        kernel, {blocks, lesser(round_up(wanted, 32), kThreads), 0, job.sequences.offsets ? "_ragged" : ""},
        &job, call);
  };

  Job k = problem.k;
  if (problem.smooth_k) {
    k.by_channel = {static_cast<float*>(call.workspace), int64_t{k.heads} * k.dim, k.dim};
    measure(k, row_bytes(k));
  }
  convert(k);
  measure(problem.v, 0);
  convert(problem.v);
  convert(problem.q);
}

}  // namespace
}  // namespace attngen::sage_quantize

ATTNGEN_ENTRIES(sage_quantize, sage_quantize::check, sage_quantize::plan, sage_quantize::launch)
