#include "attngen/topk.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_topk_params& p) {
  p.scores = in.tensor("scores");
  p.out = in.tensor("out");
  p.counts = in.tensor("counts_out");
  p.starts = in.tensor("starts");
  p.ends = in.tensor("ends");
  p.page_table = in.tensor("page_table");
  p.sequences = in.tensor("sequences");
  p.page_size = in.integer("page_size");
  p.compressed = in.flag("compressed");
  p.relative = in.flag("relative");
  p.first_request = in.integer("first_request");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(topk, attngen::binding::read)
