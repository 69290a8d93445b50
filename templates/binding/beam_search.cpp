#include "attngen/beam_search.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operations.
void read_state(Arguments& in, attngen_beam_state& state) {
  state.beams = {in.tensor("tokens"), in.tensor("lengths"), in.tensor("cum_log_probs"), {}};
  state.prompt_lengths = in.tensor("prompt_lengths");
  state.pad_tokens = in.tensor("pad_tokens");
  state.beams.log_probs = in.tensor("log_probs");
  state.length_penalty = in.tensor("length_penalty");
  state.hypotheses = {in.tensor("hypothesis_tokens"), in.tensor("hypothesis_lengths"),
                      in.tensor("hypothesis_cum_log_probs"), in.tensor("hypothesis_log_probs")};
  state.hypothesis_scores = in.tensor("hypothesis_scores");
  state.hypothesis_counts = in.tensor("hypothesis_counts");
  state.done = in.flags("done");
}

void read_step(Arguments& in, attngen_beam_step_params& p) {
  p.logits = in.tensor("logits");
  p.out = in.tensor("out");
  p.finished = in.flags("finished");
  read_state(in, p.state);
  p.slots = in.tensor("slots");
  p.parents = in.tensor("parents");
  p.end_tokens = in.tensor("end_tokens");
  p.stop_words = in.tensor("stop_words");
  p.max_lengths = in.tensor("max_lengths");
  p.diversity_rate = in.tensor("diversity_rate");
  p.early_stopping = in.tensor("early_stopping");
  p.keep_scale = in.flag("keep_scale");
  p.cache_indirection = in.tensor("cache_indirection");
  p.next_cache_indirection = in.tensor("next_cache_indirection");
  p.kept_tokens = in.integer("kept_tokens");
  p.ring_size = in.integer("ring_size");
  p.trtllm_rules = in.flag("trtllm_rules");
  p.worst_scores = in.tensor("worst_scores");
  p.tree_tokens = in.tensor("tree_tokens");
  p.tree_parents = in.tensor("tree_parents");
  p.tree_log_probs = in.tensor("tree_log_probs");
}

void read_gather(Arguments& in, attngen_gather_beams_params& p) {
  p.scores = in.tensor("scores");
  p.out = {in.tensor("out_tokens"), in.tensor("out_lengths"), in.tensor("out_cum_log_probs"),
           in.tensor("out_log_probs")};
  read_state(in, p.state);
  p.finished = in.flags("finished");
}

void read_trace(Arguments& in, attngen_trace_beams_params& p) {
  p.tree_tokens = in.tensor("tree_tokens");
  p.tree_parents = in.tensor("tree_parents");
  p.lengths = in.tensor("lengths");
  p.tokens = in.tensor("tokens");
  p.tree_log_probs = in.tensor("tree_log_probs");
  p.log_probs = in.tensor("log_probs");
  p.finished = in.flags("finished");
}

void read_words(Arguments& in, attngen_collect_words_params& p) {
  p.addresses = in.tensor("addresses");
  p.widths = in.tensor("widths");
  p.out = in.tensor("out");
  p.finished = in.flags("finished");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(beam_step, attngen::binding::read_step)
ATTNGEN_BIND(gather_beams, attngen::binding::read_gather)
ATTNGEN_BIND(trace_beams, attngen::binding::read_trace)
ATTNGEN_BIND(collect_words, attngen::binding::read_words)
