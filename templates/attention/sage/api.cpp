// Checks and launches sage_quantize.
#include <climits>

#include "attention/sage/problem.h"
#include "generated/arguments/sage_quantize.h"
#include "generated/keys.h"
#include "host/driver.h"

namespace attngen::sage_quantize {
namespace {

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
  require(x.size(-3) < kMaxTokens, x.name(), " must span fewer than 2^29 tokens, got ", x.size(-3), kLimit);
  return {batch, x.size(-3), offsets.data<int32_t>(), nullptr, nullptr, false};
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
  job.x = x.rows(sequences.offsets);
  job.out = out.rows(sequences.offsets);

  job.block_tokens = lesser(block_tokens, kMaxTokens);
  job.blocks = ceil_div(sequences.tokens, job.block_tokens);
  const int usual_length = sequences.tokens / (sequences.offsets ? greater(sequences.batch, 1) : 1);
  job.parts = clamp(usual_length / kPartTokens, 1, kMaxParts);
  const int64_t rows = greater<int64_t>(int64_t{outer_size(job)} * sequences.tokens, sequences.batch);
  require(rows <= INT_MAX / greater(job.heads, 1), x.name(), " must have fewer than 2^31 rows, got ", rows,
          " times ", job.heads, kLimit);
  return job;
}

Table table_of(const Tensor& scales) {
  return {scales.data<float>(), scales.ndim() == 3 ? scales.stride(0) : 0, scales.stride(-2)};
}

Job by_token_block(const Tensor& x, const Tensor& out, const Tensor& scales, const Sequences& sequences,
                   int block_tokens) {
  Job job = job_for(x, out, sequences, block_tokens);
  sequences.offsets
      ? scales.require_shape({job.heads, sequences.tokens}, "[heads, tokens]")
      : scales.require_shape({sequences.batch, job.heads, job.blocks}, "[batch, heads, blocks]");
  job.token_scales = table_of(scales);
  return job;
}

Problem check(const declared::SageQuantize& in) {
  require(in.size.kv_heads > 0 && in.size.heads % in.size.kv_heads == 0,
          "k must have a number of heads that divides q's ", in.size.heads, ", got ", in.size.kv_heads);
  Sequences queries = sequences_of(in.q, in.size.batch, in.cu_seqlens_q);
  Sequences keys = sequences_of(in.k, in.size.batch, in.cu_seqlens_k);
  queries.lengths = in.q_lens.data<int32_t>();
  keys.starts = in.kv_starts.data<int32_t>();
  keys.lengths = in.kv_lens.data<int32_t>();
  keys.are_keys = true;
  Problem problem{by_token_block(in.q, in.q_out, in.q_token_scales, queries, in.q_token_block),
                  by_token_block(in.k, in.k_out, in.k_token_scales, keys, in.k_token_block),
                  job_for(in.v, in.v_out, keys, kValueBlockTokens), in.smooth_k};
  problem.v.by_channel = table_of(in.v_channel_scales);
  problem.v.queries = queries;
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
