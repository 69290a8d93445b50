#include "attngen/merge.h"
#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_merge_params& p) {
  const std::vector<attngen_tensor>& outs = in.tensors("outs");
  const std::vector<attngen_tensor>& softmaxes = in.tensors("softmaxes");
  if (outs.size() != softmaxes.size()) throw Failure{"ValueError", "outs and softmaxes must be equally many"};
  p.outs = outs.data();
  p.softmaxes = softmaxes.data();
  p.count = int32_t(outs.size());
  p.stacked = in.flag("stacked");
  p.out = in.tensor("out");
  p.softmax_out = in.tensor("softmax_out");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(merge, attngen::binding::read)
