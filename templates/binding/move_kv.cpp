#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operation.
void read(Arguments& in, attngen_move_kv_params& p) {
  const std::vector<attngen_tensor>& caches = in.tensors("caches");
  p.caches = caches.data();
  p.count = int32_t(caches.size());
  p.page_table = in.tensor("page_table");
  p.prefix_lens = in.tensor("prefix_lens");
  p.accepted = in.tensor("accepted");
  p.kv_starts = in.tensor("kv_starts");
  p.kept_tokens = in.integer("kept_tokens");
  p.ring_size = in.integer("ring_size");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(move_kv, attngen::binding::read)
