#include "attngen/sample.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_sample_params& p) {
  p.logits = in.tensor("logits");
  p.out = in.tensor("out");
  p.log_probs = in.tensor("log_probs");
  p.temperature = in.real("temperature");
  p.row_temperature = in.tensor("temperature");
  p.top_k = in.integer("top_k");
  p.row_top_k = in.tensor("top_k");
  p.top_p = in.real("top_p");
  p.row_top_p = in.tensor("top_p");
  p.min_p = in.real("min_p");
  p.row_min_p = in.tensor("min_p");
  p.seed = in.integer64("seed");
  p.row_seed = in.tensor("seed");
  p.offset = in.integer64("offset");
  p.row_offset = in.tensor("offset");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(sample, attngen::binding::read)
