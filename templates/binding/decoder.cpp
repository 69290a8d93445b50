#include "attngen/decoder.h"

#include "binding/binding.h"

// In the order of the Python package's operations.
namespace attngen::binding {
namespace {

// Valid until this thread's next call.
const attngen_requests* read_requests(Arguments& in) {
  thread_local attngen_requests r;
  r.size = sizeof(r);
  r.tokens = in.tensor("tokens");
  r.lengths = in.tensor("lengths");
  r.prompt_lengths = in.tensor("prompt_lengths");
  r.slots = in.tensor("slots");
  r.embedding_bias = in.tensor("embedding_bias");
  r.temperature = in.tensor("temperature");
  r.repetition_penalty = in.tensor("repetition_penalty");
  r.presence_penalty = in.tensor("presence_penalty");
  r.frequency_penalty = in.tensor("frequency_penalty");
  r.min_new_tokens = in.tensor("min_new_tokens");
  r.end_tokens = in.tensor("end_tokens");
  r.no_repeat_ngram_size = in.tensor("no_repeat_ngram_size");
  r.bad_words = in.tensor("bad_words");
  r.allows_virtual_tokens = in.flag("allows_virtual_tokens");
  return &r;
}

void read_process(Arguments& in, attngen_process_logits_params& p) {
  p.logits = in.tensor("logits");
  p.out = in.tensor("out");
  p.requests = read_requests(in);
  p.rows_per_setting = in.integer("rows_per_setting");
  p.finished = in.flags("finished");
}

void read_step(Arguments& in, attngen_decoder_step_params& p) {
  p.logits = in.tensor("logits");
  p.out = in.tensor("out");
  p.finished = in.flags("finished");
  p.vocab_size = in.integer("vocab_size");
  p.requests = read_requests(in);
  p.top_k = in.tensor("top_k");
  p.top_p = in.tensor("top_p");
  p.min_p = in.tensor("min_p");
  p.seed = in.tensor("seed");
  p.current_top_p = in.tensor("current_top_p");
  p.top_p_decay = in.tensor("top_p_decay");
  p.top_p_floor = in.tensor("top_p_floor");
  p.top_p_reset_token = in.tensor("top_p_reset_token");
  p.stop_words = in.tensor("stop_words");
  p.max_lengths = in.tensor("max_lengths");
  p.log_probs = in.tensor("log_probs");
  p.cum_log_probs = in.tensor("cum_log_probs");
  p.pad_token = in.integer("pad_token");
  p.drop_end_token = in.flag("drop_end_token");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(process_logits, attngen::binding::read_process)
ATTNGEN_BIND(decoder_step, attngen::binding::read_step)
