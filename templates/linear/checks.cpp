#include "linear/checks.h"

#include "linear/read_batch.h"
#include "linear/step/params.h"

namespace attngen::linear {
namespace {

template <class Arguments>
Problem with_states(const Arguments& in) {
  Problem problem{};
  problem.heads = int(in.size.heads);
  problem.key_dim = int(in.size.key_dim);
  problem.value_dim = int(in.size.value_dim);
  problem.source = problem.state = reals_of(in.state);
  if (in.replay_log) {
    const int64_t width = 2 * in.size.key_dim + in.size.value_dim;
    in.replay_log.require_shape(in.replay_log.leading_shape(3).with({width}),
                                "[pool, heads, capacity, 2 * key_dim + value_dim]");
    problem.replay = {reals_of(in.replay_log), reals_of(in.replay_counts), int(in.size.capacity)};
  }
  return problem;
}

template <class Arguments>
Problem with_tokens(const Arguments& in, const Tensor& q, const Tensor& k, const Tensor& v) {
  require(in.size.key_heads > 0 && in.size.heads % in.size.key_heads == 0, "the ", in.size.heads,
          " heads of the values must be a multiple of the ", in.size.key_heads, " of the keys");
  Problem problem = with_states(in);
  const bool is_ragged = bool(in.cu_seqlens);
  problem.q = q.rows(is_ragged);
  problem.k = k.rows(is_ragged);
  problem.v = v.rows(is_ragged);
  problem.out = in.out.rows(is_ragged);
  if (in.initial_state) problem.source = reals_of(in.initial_state);
  problem.batch = batch_of(in);
  problem.dtype = real_of(q);
  problem.group = Divisor::of(greater(int(in.size.heads / in.size.key_heads), 1));
  problem.is_batch_invariant = in.batch_invariant;
  return problem;
}

const Problem& within_limits(const Problem& problem) {
  require(problem.key_dim % 8 == 0 && 0 < problem.key_dim && problem.key_dim <= step::kMostKeyChannels,
          "key_dim must be a multiple of 8 from 8 to ", step::kMostKeyChannels, ", got ", problem.key_dim,
          kLimit);
  require(problem.value_dim % 8 == 0, "value_dim must be a multiple of 8, got ", problem.value_dim, kLimit);
  // With a wide margin, so that the blocks of a launch can be numbered.
  const double rows = double(problem.batch.requests + 1024.) * problem.heads * (problem.value_dim + 256.);
  require(rows < 0x1p35, "the batch has too many requests for its heads: ", problem.batch.requests, kLimit);
  return problem;
}

}  // namespace

Problem check_delta_rule(const declared::DeltaRule& in) {
  require(std::isfinite(in.lower_bound) && in.lower_bound <= 0,
          "lower_bound must be negative and finite, got ", in.lower_bound);
  const bool has_channels = in.gate.ndim() == in.q.ndim(), is_ragged = bool(in.cu_seqlens);
  require(!in.dt_bias || in.dt_bias.ndim() == 1 + has_channels, "dt_bias must have shape ",
          has_channels ? "[heads, key_dim]" : "[heads]", " like a token's gates, got ", in.dt_bias.shape());
  Problem problem = with_tokens(in, in.q, in.k, in.v);
  problem.mixer = has_channels ? Mixer::kda : Mixer::gdn;
  problem.scale = in.scale ? in.scale : float(1 / std::sqrt(double(problem.key_dim)));
  problem.normalises = !in.skips_norm;
  Gates& gates = problem.gates;
  gates.gate = reals_of(in.gate, is_ragged);
  gates.beta = reals_of(in.beta, is_ragged);
  gates.rate = reals_of(in.a_log);
  gates.bias = reals_of(in.dt_bias);
  gates.form = in.activated_gate ? GateForm::activated
               : in.lower_bound  ? GateForm::bounded
                                 : GateForm::softplus;
  gates.lower_bound = in.lower_bound;
  gates.beta_factor = in.activated_beta ? 0 : in.doubles_beta ? 2 : 1;
  if (has_channels) in.gate.require_rows();
  return within_limits(problem);
}

Problem check_mamba2(const declared::Mamba2& in) {
  require(in.dt_least <= in.dt_most, "dt_limit must ascend, got (", in.dt_least, ", ", in.dt_most, ")");
  Problem problem = with_tokens(in, in.c, in.b, in.x);
  problem.mixer = Mixer::mamba2;
  problem.scale = 1;
  problem.skip = reals_of(in.d);
  Gates& gates = problem.gates;
  gates.gate = reals_of(in.dt, bool(in.cu_seqlens));
  gates.rate = reals_of(in.a);
  gates.bias = reals_of(in.dt_bias);
  gates.form = GateForm::mamba2;
  gates.skips_softplus = in.skips_softplus;
  gates.least_step = in.clamps_dt ? in.dt_least : -INFINITY;
  gates.most_step = in.clamps_dt ? in.dt_most : INFINITY;
  return within_limits(problem);
}

// A step in which no request has a token, and none is padding for that.
Problem check_settle_replay(const declared::SettleReplay& in) {
  Problem problem = with_states(in);
  Batch& batch = problem.batch;
  batch.slots = indices_of(in.slots);
  batch.accepted = indices_of(in.accepted);
  batch.requests = int(in.size.batch);
  batch.read_pool = batch.write_pool = int(in.size.pool);
  batch.pad_slot = in.params.has_pad_slot ? in.pad_slot : kNoSlot;
  batch.reads = batch.writes = true;
  if (!in.slots) require_own_slots(in.state, batch.requests, "slots");
  return within_limits(problem);
}

}  // namespace attngen::linear
