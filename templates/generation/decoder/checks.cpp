#include "generation/decoder/checks.h"

#include <climits>

#include "generation/sample/checks.h"

namespace attngen::decoder {
namespace {

using sample::logits_of, sample::per_row;

template <class Arguments>
Requests requests_of(const Arguments& in, int vocab, int rows_per_setting) {
  const int slots = in.size.slots, count = slots / rows_per_setting;
  require(in.slots || in.size.rows == slots, "without slots, logits must have a row for each of the ", slots,
          " slots, got ", in.size.rows);
  require(slots % rows_per_setting == 0, "rows_per_setting must divide the ", slots, " slots, got ",
          rows_per_setting);
  const auto by_request = [count](const Tensor& tensor) -> const Tensor& {
    if (tensor && tensor.size(0) != count)
      refuse(tensor.name(), " must have an entry for each of ", count, " requests, got ", tensor.shape());
    return tensor;
  };
  Requests requests{};
  requests.slot_count = slots;
  requests.capacity = in.size.max_length;
  requests.tokens = in.tokens.template data<int32_t>();
  requests.token_stride = in.tokens.stride(0);
  requests.slots = per_row<int32_t>(in.slots);
  requests.lengths = per_row<int32_t>(in.lengths);
  requests.prompt_lengths = per_row(in.prompt_lengths, 0);
  requests.rows_per_setting = rows_per_setting;
  if (in.embedding_bias)
    requests.bias = logits_of(in.embedding_bias.require_shape({count, vocab}, "[requests, vocab]"), vocab);
  requests.temperature = per_row(by_request(in.temperature), 1.f);
  requests.repetition_penalty = per_row(by_request(in.repetition_penalty), 1.f);
  requests.presence_penalty = per_row(by_request(in.presence_penalty), 0.f);
  requests.frequency_penalty = per_row(by_request(in.frequency_penalty), 0.f);
  requests.min_new_tokens = per_row(by_request(in.min_new_tokens), 0);
  requests.no_repeat_ngram_size = per_row(by_request(in.no_repeat_ngram_size), 0);
  requests.end_tokens = by_request(in.end_tokens).table();
  requests.end_token_count = in.end_tokens ? in.end_tokens.size(1) : 0;
  requests.bad_words = word_lists(by_request(in.bad_words));
  requests.allows_virtual_tokens = in.allows_virtual_tokens;
  return requests;
}

}  // namespace

WordLists word_lists(const Tensor& words) {
  if (!words) return {};
  return {words.data<int32_t>(), words.stride(0), words.stride(1), words.size(2)};
}

ProcessProblem check_process(const declared::ProcessLogits& in) {
  const Tensor &logits = in.logits, &out = in.out;
  const bool is_in_place =
      logits.data() == out.data() && logits.dtype() == out.dtype() && logits.stride(0) == out.stride(0);
  if (!is_in_place) require_apart(out, logits);
  const int vocab = in.size.vocab;
  return {logits.size(0), logits_of(logits, vocab), logits_of(out, vocab),
          requests_of(in, vocab, in.rows_per_setting ? in.rows_per_setting : 1),
          per_row<uint8_t>(in.finished)};
}

StepProblem check_step(const declared::DecoderStep& in) {
  StepProblem problem{};
  problem.rows = in.size.rows;
  problem.logits = logits_of(in.logits, in.vocab_size);
  problem.requests = requests_of(in, in.vocab_size, 1);
  problem.out = per_row<int32_t>(in.out);
  problem.finished = per_row<uint8_t>(in.finished);
  problem.top_k = per_row(in.top_k, 0);
  problem.top_p = per_row(in.top_p, 1.f);
  problem.min_p = per_row(in.min_p, 0.f);
  problem.seed = per_row(in.seed, uint64_t{0});
  problem.current_top_p = per_row<float>(in.current_top_p);
  problem.top_p_decay = per_row(in.top_p_decay, 1.f);
  problem.top_p_floor = per_row(in.top_p_floor, 0.f);
  problem.top_p_reset_token = per_row(in.top_p_reset_token, -1);
  problem.stop_words = word_lists(in.stop_words);
  problem.max_lengths = per_row(in.max_lengths, INT_MAX);
  problem.cum_log_probs = per_row<float>(in.cum_log_probs);
  if (in.log_probs) {
    problem.log_probs = in.log_probs.data<float>();
    problem.log_prob_slot_stride = in.log_probs.stride(0);
    problem.log_prob_token_stride = in.log_probs.stride(1);
  }
  problem.pad_token = in.pad_token;
  problem.drop_end_token = in.drop_end_token;
  return problem;
}

}  // namespace attngen::decoder
