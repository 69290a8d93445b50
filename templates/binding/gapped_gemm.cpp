#include "attngen/gapped_gemm.h"

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_gapped_gemm_params& p) {
  p.a = in.tensor("a");
  p.a_scales = in.tensor("a_scales");
  p.b = in.tensor("b");
  p.b_scales = in.tensor("b_scales");
  p.out = in.tensor("out");
  p.left = in.integer("head_splits");
  p.gap = in.integer("head_splits");
  p.right = in.integer("head_splits");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(gapped_gemm, attngen::binding::read)
