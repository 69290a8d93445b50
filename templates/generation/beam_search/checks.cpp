#include "generation/beam_search/checks.h"

#include <algorithm>
#include <climits>
#include <type_traits>

#include "generation/decoder/checks.h"
#include "generation/sample/apart_reader.h"
#include "host/checks/overlap.h"

namespace attngen::beam_search {
namespace {

using sample::Access, sample::ApartReader;

constexpr int kLongest = 1 << 30;  // of sequences and vocabularies, so that indices past them fit an int
constexpr const char* kBySlot = "[slots]";
constexpr const char* kByBeam = "[slots, beams]";
constexpr const char* kByToken = "[slots, beams, max_length]";

template <class T>
Table<T> table(const Tensor& tensor, const Shape& shape, const char* axes) {
  if (!tensor) return {};
  const attngen_dtype dtype = std::is_same_v<T, float>     ? ATTNGEN_FP32
                              : std::is_same_v<T, uint8_t> ? ATTNGEN_UINT8
                              : std::is_same_v<T, int64_t> ? ATTNGEN_INT64
                                                           : ATTNGEN_INT32;
  Table<T> table{tensor.require_dtype({dtype}).require_shape(shape, axes).template data<T>(), {}};
  for (int axis = 0; axis < shape.ndim; ++axis) table.strides[axis] = tensor.stride(axis);
  return table;
}

// `[slots, beams, max_length]`
Shape geometry_of(const Tensor& tokens) {
  tokens.require_ndim(3, kByToken);
  require(1 <= tokens.size(1) && tokens.size(1) <= kMaxBeams, tokens.name(), " must have from 1 to ",
          kMaxBeams, " beams, got ", tokens.size(1));
  require(tokens.size(0) <= INT_MAX / kMaxBeams && tokens.size(2) <= kLongest, tokens.name(),
          " must have under 2^25 slots and at most 2^30 tokens, got shape ", tokens.shape(), kLimit);
  return tokens.shape();
}

struct Names {
  const char *tokens, *lengths, *cum_log_probs, *log_probs;
};

Sequences sequences(const attngen_sequences& given, const Names& names, const Shape& shape,
                    ApartReader& reader, Access access) {
  const Shape each{shape.sizes[0], shape.sizes[1]};
  return {
      table<int32_t>(reader.required(names.tokens, given.tokens, access).require_rows(4), shape, kByToken),
      table<int32_t>(reader.required(names.lengths, given.lengths, access), each, kByBeam),
      table<float>(reader.required(names.cum_log_probs, given.cum_log_probs, access), each, kByBeam),
      table<float>(reader.optional(names.log_probs, given.log_probs, access), shape, kByToken)};
}

State check_state(const attngen_beam_state& given, ApartReader& reader, Access access) {
  const Shape shape = geometry_of(reader.plain.required("tokens", given.beams.tokens));
  State state{};
  state.slots = shape.sizes[0], state.width = shape.sizes[1], state.max_length = shape.sizes[2];
  const Shape slots{state.slots};
  state.beams =
      sequences(given.beams, {"tokens", "lengths", "cum_log_probs", "log_probs"}, shape, reader, access);
  state.prompt_lengths =
      table<int32_t>(reader.required("prompt_lengths", given.prompt_lengths), slots, kBySlot);
  state.pad_tokens = table<int32_t>(reader.required("pad_tokens", given.pad_tokens), slots, kBySlot);
  state.length_penalty =
      table<float>(reader.optional("length_penalty", given.length_penalty), slots, kBySlot);
  if (given.hypotheses.tokens.dtype == ATTNGEN_ABSENT) {
    for (const attngen_tensor* part :
         {&given.hypotheses.lengths, &given.hypotheses.cum_log_probs, &given.hypotheses.log_probs,
          &given.hypothesis_scores, &given.hypothesis_counts, &given.done})
      reader.plain.optional("each tensor of the hypotheses", *part).only_with(false, "hypothesis_tokens");
    return state;
  }
  const Names names{"hypothesis_tokens", "hypothesis_lengths", "hypothesis_cum_log_probs",
                    "hypothesis_log_probs"};
  state.hypotheses = sequences(given.hypotheses, names, shape, reader, access);
  require(state.beams.log_probs || !state.hypotheses.log_probs, "hypothesis_log_probs needs log_probs");
  state.hypothesis_scores =
      table<float>(reader.required("hypothesis_scores", given.hypothesis_scores, access),
                   slots.with({state.width}), kByBeam);
  state.hypothesis_counts =
      table<int32_t>(reader.required("hypothesis_counts", given.hypothesis_counts, access), slots, kBySlot);
  state.done = table<uint8_t>(reader.required("done", given.done, access), slots, kBySlot);
  return state;
}

void check_rows(const attngen_beam_step_params& params, ApartReader& reader, Step& step) {
  const Tensor logits = reader.required("logits", params.logits),
               slots = reader.optional("slots", params.slots);
  const int width = step.state.width;
  step.rows = slots ? slots.require_ndim(1, "[rows]").size(0) : step.state.slots;
  step.slots = table<int32_t>(slots, {step.rows}, "[rows]");
  logits.require_dtype({ATTNGEN_FP32, ATTNGEN_FP16, ATTNGEN_BF16})
      .require_shape({int64_t{step.rows} * width, Shape::kAny}, "[rows * beams, vocab]")
      .require_rows(logits.element_bytes());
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
  step.out =
      table<int32_t>(reader.required("out", params.out, Access::write), {step.rows, width}, "[rows, beams]");
  step.parents = table<int32_t>(reader.optional("parents", params.parents, Access::write), {step.rows, width},
                                "[rows, beams]");
}

void check_settings(const attngen_beam_step_params& params, ApartReader& reader, Step& step) {
  const Shape slots{step.state.slots};
  const Tensor end_tokens = reader.optional("end_tokens", params.end_tokens);
  step.end_tokens = table<int32_t>(end_tokens, slots.with({Shape::kAny}), "[slots, count]");
  step.end_token_count = end_tokens ? end_tokens.size(1) : 0;
  require(step.end_token_count <= kMaxBeams, "end_tokens must have at most ", kMaxBeams, " columns, got ",
          step.end_token_count);
  step.proposal_count = step.state.width + std::max(step.state.width, step.end_token_count);
  step.stop_words = decoder::word_lists(reader.optional("stop_words", params.stop_words), step.state.slots);
  step.max_lengths = table<int32_t>(reader.optional("max_lengths", params.max_lengths), slots, kBySlot);
  step.diversity_rate =
      table<float>(reader.optional("diversity_rate", params.diversity_rate), slots, kBySlot);
  step.early_stopping =
      table<int32_t>(reader.optional("early_stopping", params.early_stopping), slots, kBySlot);
  step.keep_scale = params.keep_scale;
  step.trtllm_rules = params.trtllm_rules;
}

void check_indirection(const attngen_beam_step_params& params, ApartReader& reader, Step& step) {
  constexpr const char* kAxes = "[slots, beams, cache slots]";
  const Tensor current = reader.plain.optional("cache_indirection", params.cache_indirection);
  const Tensor next = reader.optional("next_cache_indirection", params.next_cache_indirection, Access::write);
  next.only_with(bool(current), "cache_indirection");
  require(params.ring_size || !params.kept_tokens, "kept_tokens needs ring_size");
  require(current || !params.ring_size, "ring_size needs cache_indirection");
  if (!current) return;
  if (!is_same_view(current, next)) reader.add(current, next ? Access::read : Access::write);
  step.indirection = table<int32_t>(current, {step.state.slots, step.state.width, Shape::kAny}, kAxes);
  step.next_indirection = table<int32_t>(next ? next : current, current.shape(), kAxes);
  step.cache_slots = params.ring_size ? params.ring_size : step.state.max_length;
  require(step.cache_slots <= current.size(2), "cache_indirection must have ", step.cache_slots,
          " cache slots, got ", current.size(2));
  if (!params.ring_size) return;
  require(0 <= params.kept_tokens && params.kept_tokens < params.ring_size,
          "kept_tokens must be at least 0 and below ring_size, ", params.ring_size, ", got ",
          params.kept_tokens);
  step.ring = {params.kept_tokens, Divisor::of(params.ring_size - params.kept_tokens)};
}

}  // namespace

Step check_step(const attngen_beam_step_params& params, const TensorReader& plain) {
  ApartReader reader(plain);
  Step step{};
  const State& state = step.state = check_state(params.state, reader, Access::write);
  check_rows(params, reader, step);
  check_settings(params, reader, step);
  check_indirection(params, reader, step);
  step.finished = table<uint8_t>(reader.required("finished", params.finished, Access::write),
                                 {state.slots, state.width}, kByBeam);
  const Tensor worst_scores = reader.optional("worst_scores", params.worst_scores, Access::write);
  step.worst_scores =
      table<float>(worst_scores.only_with(bool(state.done), "hypothesis_tokens"), {state.slots}, kBySlot);
  const Shape shape{state.slots, state.width, state.max_length};
  step.tree_tokens =
      table<int32_t>(reader.optional("tree_tokens", params.tree_tokens, Access::write), shape, kByToken);
  step.tree_parents =
      table<int32_t>(reader.optional("tree_parents", params.tree_parents, Access::write), shape, kByToken);
  step.tree_log_probs =
      table<float>(reader.optional("tree_log_probs", params.tree_log_probs, Access::write), shape, kByToken);
  return step;
}

Gather check_gather(const attngen_gather_beams_params& params, const TensorReader& plain) {
  ApartReader reader(plain);
  const State state = check_state(params.state, reader, Access::read);
  const Names names{"out_tokens", "out_lengths", "out_cum_log_probs", "out_log_probs"};
  const Sequences out =
      sequences(params.out, names, {state.slots, state.width, state.max_length}, reader, Access::write);
  require(!out.log_probs || (state.hypotheses.tokens ? state.hypotheses : state.beams).log_probs,
          "out_log_probs needs log_probs, and those of any hypotheses");
  return {state, out,
          table<float>(reader.required("scores", params.scores, Access::write), {state.slots, state.width},
                       kByBeam),
          table<uint8_t>(reader.optional("finished", params.finished), {state.slots, state.width}, kByBeam)};
}

Trace check_trace(const attngen_trace_beams_params& params, const TensorReader& plain) {
  ApartReader reader(plain);
  const Tensor tree_tokens = reader.required("tree_tokens", params.tree_tokens);
  const Shape shape = geometry_of(tree_tokens);
  const Trace trace{
      tree_tokens.size(0),
      tree_tokens.size(1),
      tree_tokens.size(2),
      table<int32_t>(tree_tokens, shape, kByToken),
      table<int32_t>(reader.required("tree_parents", params.tree_parents), shape, kByToken),
      table<int32_t>(reader.required("lengths", params.lengths), tree_tokens.leading_shape(2), kByBeam),
      table<int32_t>(reader.required("tokens", params.tokens, Access::write), shape, kByToken),
      table<float>(reader.optional("tree_log_probs", params.tree_log_probs), shape, kByToken),
      table<float>(reader.optional("log_probs", params.log_probs, Access::write), shape, kByToken),
      table<uint8_t>(reader.optional("finished", params.finished, Access::write),
                     tree_tokens.leading_shape(2), kByBeam)};
  require(bool(trace.tree_log_probs) == bool(trace.log_probs),
          "tree_log_probs and log_probs need each other");
  return trace;
}

WordCollection check_words(const attngen_collect_words_params& params, const TensorReader& plain) {
  ApartReader reader(plain);
  const Tensor out = reader.required("out", params.out, Access::write);
  const Table<int32_t> lists = table<int32_t>(out, {Shape::kAny, 2, Shape::kAny}, "[slots, 2, width]");
  require(out.size(2) <= kLongest, "out must have a width of at most 2^30, got ", out.size(2), kLimit);
  const Tensor finished = reader.optional("finished", params.finished, Access::write);
  const Table<uint8_t> flags = table<uint8_t>(finished, {out.size(0), Shape::kAny}, kByBeam);
  const int beams = finished ? finished.size(1) : 1;
  require(1 <= beams && beams <= kMaxBeams, "finished must have from 1 to ", kMaxBeams, " beams, got ",
          beams);
  return {out.size(0),
          out.size(2),
          beams,
          table<int64_t>(reader.required("addresses", params.addresses), {out.size(0)}, kBySlot),
          table<int32_t>(reader.required("widths", params.widths), {out.size(0)}, kBySlot),
          lists,
          flags};
}

}  // namespace attngen::beam_search
