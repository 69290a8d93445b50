#include "generation/decoder/checks.h"

#include <climits>

#include "generation/sample/apart_reader.h"
#include "generation/sample/checks.h"
#include "host/entry.h"

namespace attngen::decoder {
namespace {

using sample::Access, sample::ApartReader, sample::logits_of, sample::per_row;

constexpr const char* kSlots = "[slots]";

// Reads settings that have `count` entries.
auto settings(ApartReader& reader, int count) {
  return [&reader, count](const char* name, const attngen_tensor& view, auto off) {
    return per_row(reader.optional(name, view), count, kSlots, off);
  };
}

void check_histories(const attngen_requests& r, ApartReader& reader, int rows, Access access,
                     Requests& requests) {
  const Tensor tokens = reader.required("tokens", r.tokens, access),
               slots = reader.optional("slots", r.slots);
  tokens.require_dtype({ATTNGEN_INT32}).require_ndim(2, "[slots, max_length]").require_rows(4);
  const int count = requests.slot_count = tokens.size(0);
  require(slots || rows == count, "without slots, logits must have a row for each of the ", count,
          " slots, got ", rows);
  requests.capacity = tokens.size(1);
  requests.tokens = tokens.data<int32_t>();
  requests.token_stride = tokens.stride(0);
  requests.slots = per_row<int32_t>(slots, rows, "[rows]");
  requests.lengths = per_row<int32_t>(reader.required("lengths", r.lengths, access), count, kSlots);
  requests.prompt_lengths = settings(reader, count)("prompt_lengths", r.prompt_lengths, 0);
}

Requests check_requests(const attngen_requests& r, ApartReader& reader, int rows, int vocab,
                        int rows_per_setting, Access access) {
  Requests requests{};
  check_histories(r, reader, rows, access, requests);
  require(rows_per_setting > 0 && requests.slot_count % rows_per_setting == 0,
          "rows_per_setting must divide the ", requests.slot_count, " slots, got ", rows_per_setting);
  requests.rows_per_setting = rows_per_setting;
  const int count = requests.slot_count / rows_per_setting;
  const auto setting = settings(reader, count);
  if (const Tensor bias = reader.optional("embedding_bias", r.embedding_bias))
    requests.bias = logits_of(bias.require_shape({count, vocab}, "[slots, vocab]"), vocab);
  requests.temperature = setting("temperature", r.temperature, 1.f);
  requests.repetition_penalty = setting("repetition_penalty", r.repetition_penalty, 1.f);
  requests.presence_penalty = setting("presence_penalty", r.presence_penalty, 0.f);
  requests.frequency_penalty = setting("frequency_penalty", r.frequency_penalty, 0.f);
  requests.min_new_tokens = setting("min_new_tokens", r.min_new_tokens, 0);
  requests.no_repeat_ngram_size = setting("no_repeat_ngram_size", r.no_repeat_ngram_size, 0);
  if (const Tensor end_tokens = reader.optional("end_tokens", r.end_tokens)) {
    requests.end_tokens = end_tokens.index_table({count, Shape::kAny}, "[slots, count]");
    requests.end_token_count = end_tokens.size(1);
  }
  requests.bad_words = word_lists(reader.optional("bad_words", r.bad_words), count);
  requests.allows_virtual_tokens = r.allows_virtual_tokens;
  return requests;
}

void check_sampling(const attngen_decoder_step_params& p, ApartReader& reader, StepProblem& problem) {
  const int count = problem.requests.slot_count;
  const auto setting = settings(reader, count);
  problem.top_k = setting("top_k", p.top_k, 0);
  problem.top_p = setting("top_p", p.top_p, 1.f);
  problem.min_p = setting("min_p", p.min_p, 0.f);
  problem.seed = setting("seed", p.seed, uint64_t{0});
  const Tensor current = reader.optional("current_top_p", p.current_top_p, Access::write);
  problem.current_top_p = per_row<float>(current, count, kSlots);
  const auto of_decay = [&](const char* name, const attngen_tensor& view, auto off) {
    return per_row(reader.optional(name, view).only_with(bool(current), "current_top_p"), count, kSlots, off);
  };
  problem.top_p_decay = of_decay("top_p_decay", p.top_p_decay, 1.f);
  problem.top_p_floor = of_decay("top_p_floor", p.top_p_floor, 0.f);
  problem.top_p_reset_token = of_decay("top_p_reset_token", p.top_p_reset_token, -1);
}

void check_log_probs(const attngen_decoder_step_params& p, ApartReader& reader, StepProblem& problem) {
  const int count = problem.requests.slot_count;
  problem.cum_log_probs =
      per_row<float>(reader.optional("cum_log_probs", p.cum_log_probs, Access::write), count, kSlots);
  const Tensor log_probs = reader.optional("log_probs", p.log_probs, Access::write);
  if (!log_probs) return;
  log_probs.require_dtype({ATTNGEN_FP32})
      .require_shape({count, problem.requests.capacity}, "[slots, max_length]");
  problem.log_probs = log_probs.data<float>();
  problem.log_prob_slot_stride = log_probs.stride(0);
  problem.log_prob_token_stride = log_probs.stride(1);
}

}  // namespace

WordLists word_lists(const Tensor& words, int slots) {
  if (!words) return {};
  const int32_t* data = words.indices({slots, 2, Shape::kAny}, "[slots, 2, width]");
  return {data, words.stride(0), words.stride(1), words.size(2)};
}

ProcessProblem check_process(const attngen_process_logits_params& p, const TensorReader& plain) {
  const attngen_requests given = entry::read("requests", p.requests);
  ApartReader reader(plain);
  const Tensor logits = plain.required("logits", p.logits),
               out = reader.required("out", p.out, Access::write);
  const int rows = logits.require_ndim(2, "[rows, vocab]").size(0);
  out.require_dtype({ATTNGEN_FP32}).require_shape({rows, Shape::kAny}, "[rows, vocab]");
  const bool is_in_place =
      logits.data() == out.data() && logits.dtype() == out.dtype() && logits.stride(0) == out.stride(0);
  if (!is_in_place) reader.add(logits, Access::read);
  const int vocab = out.size(1), rows_per_setting = p.rows_per_setting ? p.rows_per_setting : 1;
  ProcessProblem problem{rows, logits_of(logits, vocab), logits_of(out, vocab),
                         check_requests(given, reader, rows, vocab, rows_per_setting, Access::read)};
  problem.finished = per_row<uint8_t>(reader.optional("finished", p.finished, Access::write),
                                      problem.requests.slot_count, kSlots);
  return problem;
}

StepProblem check_step(const attngen_decoder_step_params& p, const TensorReader& plain) {
  const attngen_requests requests = entry::read("requests", p.requests);
  ApartReader reader(plain);
  const Tensor logits = reader.required("logits", p.logits);
  StepProblem problem{};
  problem.logits = logits_of(logits, p.vocab_size);
  problem.rows = logits.size(0);
  problem.requests = check_requests(requests, reader, problem.rows, p.vocab_size, 1, Access::write);

  const int count = problem.requests.slot_count;
  problem.out = per_row<int32_t>(reader.required("out", p.out, Access::write), problem.rows, "[rows]");
  problem.finished = per_row<uint8_t>(reader.required("finished", p.finished, Access::write), count, kSlots);
  problem.stop_words = word_lists(reader.optional("stop_words", p.stop_words), count);
  problem.max_lengths = settings(reader, count)("max_lengths", p.max_lengths, INT_MAX);
  problem.pad_token = p.pad_token;
  problem.drop_end_token = p.drop_end_token;
  check_sampling(p, reader, problem);
  check_log_probs(p, reader, problem);
  return problem;
}

}  // namespace attngen::decoder
