#include "generation/beam_search/checks.h"

#include <algorithm>
#include <climits>

#include "generation/decoder/checks.h"

namespace attngen::beam_search {
namespace {

constexpr int kLongest = 1 << 30;  // of sequences and vocabularies, so that indices past them fit an int

template <class T>
Table<T> table(const Tensor& tensor) {
  Table<T> table{tensor.data<T>(), {}};
  for (int axis = 0; axis < tensor.ndim(); ++axis) table.strides[axis] = tensor.stride(axis);
  return table;
}

int beams_of(const Tensor& tensor) {
  const int beams = tensor.size(1);
  require(1 <= beams && beams <= kMaxBeams, tensor.name(), " must have from 1 to ", kMaxBeams, " beams, got ",
          beams);
  return beams;
}

void require_indexable(const Tensor& tokens) {
  if (tokens.size(0) > INT_MAX / kMaxBeams || tokens.size(2) > kLongest)
    refuse(tokens.name(), " must have under 2^25 slots and at most 2^30 tokens, got shape ", tokens.shape(),
           kLimit);
}

Sequences sequences(const Tensor& tokens, const Tensor& lengths, const Tensor& cum_log_probs,
                    const Tensor& log_probs) {
  return {table<int32_t>(tokens), table<int32_t>(lengths), table<float>(cum_log_probs),
          table<float>(log_probs)};
}

template <class Arguments>
State state_of(const Arguments& in) {
  State state{};
  state.slots = in.size.slots;
  state.width = beams_of(in.tokens);
  state.max_length = in.size.max_length;
  require_indexable(in.tokens);
  state.beams = sequences(in.tokens, in.lengths, in.cum_log_probs, in.log_probs);
  state.prompt_lengths = table<int32_t>(in.prompt_lengths);
  state.pad_tokens = table<int32_t>(in.pad_tokens);
  state.length_penalty = table<float>(in.length_penalty);
  state.hypotheses = sequences(in.hypothesis_tokens, in.hypothesis_lengths, in.hypothesis_cum_log_probs,
                               in.hypothesis_log_probs);
  state.hypothesis_scores = table<float>(in.hypothesis_scores);
  state.hypothesis_counts = table<int32_t>(in.hypothesis_counts);
  state.done = table<uint8_t>(in.done);
  return state;
}

void check_logits(const Tensor& logits, Step& step) {
  logits.require_shape({int64_t{step.rows} * step.state.width, Shape::kAny}, "[rows * beams, vocab]");
  step.logits = logits.data();
  step.logits_stride = logits.stride(0);
  step.format = logits.dtype() == ATTNGEN_FP32   ? Format::fp32
                : logits.dtype() == ATTNGEN_FP16 ? Format::fp16
                                                 : Format::bf16;
  step.vocab = logits.size(1);
  require(0 < step.vocab && step.vocab <= kLongest, "logits must have from 1 to 2^30 columns, got ",
          step.vocab);
  step.slice_count = ceil_div(step.vocab, kSliceLogits);
  require(int64_t{logits.size(0)} * step.slice_count + step.rows <= INT_MAX,
          "logits must be smaller, got shape ", logits.shape(), kLimit);
}

void check_indirection(const declared::BeamStep& in, Step& step) {
  step.indirection = table<int32_t>(in.cache_indirection);
  step.next_indirection =
      in.next_cache_indirection ? table<int32_t>(in.next_cache_indirection) : step.indirection;
  step.cache_slots = in.ring_size ? in.ring_size : step.state.max_length;
  require(step.cache_slots <= in.size.cache_slots, "cache_indirection must have ", step.cache_slots,
          " cache slots, got ", in.size.cache_slots);
  if (!in.ring_size) return;
  require(in.kept_tokens < in.ring_size, "kept_tokens must be below ring_size, ", in.ring_size, ", got ",
          in.kept_tokens);
  step.ring = {in.kept_tokens, Divisor::of(in.ring_size - in.kept_tokens)};
}

}  // namespace

Step check_step(const declared::BeamStep& in) {
  Step step{};
  step.state = state_of(in);
  step.rows = in.out.size(0);
  check_logits(in.logits, step);
  if (in.cache_indirection) check_indirection(in, step);
  step.slots = table<int32_t>(in.slots);
  step.out = table<int32_t>(in.out);
  step.parents = table<int32_t>(in.parents);
  step.finished = table<uint8_t>(in.finished);
  step.end_tokens = table<int32_t>(in.end_tokens);
  step.end_token_count = in.end_tokens ? in.end_tokens.size(1) : 0;
  require(step.end_token_count <= kMaxBeams, "end_tokens must have at most ", kMaxBeams, " columns, got ",
          step.end_token_count);
  step.proposal_count = step.state.width + std::max(step.state.width, step.end_token_count);
  step.stop_words = decoder::word_lists(in.stop_words);
  step.max_lengths = table<int32_t>(in.max_lengths);
  step.diversity_rate = table<float>(in.diversity_rate);
  step.early_stopping = table<int32_t>(in.early_stopping);
  step.keep_scale = in.keep_scale;
  step.trtllm_rules = in.trtllm_rules;
  step.worst_scores = table<float>(in.worst_scores);
  step.tree_tokens = table<int32_t>(in.tree_tokens);
  step.tree_parents = table<int32_t>(in.tree_parents);
  step.tree_log_probs = table<float>(in.tree_log_probs);
  return step;
}

Gather check_gather(const declared::GatherBeams& in) {
  require(!in.out_log_probs || !in.hypothesis_tokens || in.hypothesis_log_probs,
          "out_log_probs needs hypothesis_log_probs if there are hypotheses");
  return {state_of(in), sequences(in.out_tokens, in.out_lengths, in.out_cum_log_probs, in.out_log_probs),
          table<float>(in.scores), table<uint8_t>(in.finished)};
}

Trace check_trace(const declared::TraceBeams& in) {
  require_indexable(in.tree_tokens);
  return {int(in.size.slots),
          beams_of(in.tree_tokens),
          int(in.size.max_length),
          table<int32_t>(in.tree_tokens),
          table<int32_t>(in.tree_parents),
          table<int32_t>(in.lengths),
          table<int32_t>(in.tokens),
          table<float>(in.tree_log_probs),
          table<float>(in.log_probs),
          table<uint8_t>(in.finished)};
}

WordCollection check_words(const declared::CollectWords& in) {
  require(in.size.width <= kLongest, "out must have a width of at most 2^30, got ", in.size.width, kLimit);
  return {int(in.size.slots),           int(in.size.width),        in.finished ? beams_of(in.finished) : 1,
          table<int64_t>(in.addresses), table<int32_t>(in.widths), table<int32_t>(in.out),
          table<uint8_t>(in.finished)};
}

}  // namespace attngen::beam_search
