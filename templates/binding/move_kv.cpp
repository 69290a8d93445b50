#include "attngen/move_kv.h"
#include "binding/binding.h"

namespace attngen::binding {
namespace {

template <class Params>
void read_caches(Arguments& in, Params& p) {
  const std::vector<attngen_tensor>& caches = in.tensors("caches");
  p.caches = caches.data();
  p.count = int32_t(caches.size());
  p.page_table = in.tensor("page_table");
}

// In the order of the Python package's operations.
void read_move(Arguments& in, attngen_move_kv_params& p) {
  read_caches(in, p);
  p.prefix_lens = in.tensor("prefix_lens");
  p.accepted = in.tensor("accepted");
  p.kv_starts = in.tensor("kv_starts");
  p.kept_tokens = in.integer("kept_tokens");
  p.ring_size = in.integer("ring_size");
}

void read_compact(Arguments& in, attngen_compact_kv_params& p) {
  read_caches(in, p);
  p.chosen = in.tensor("chosen");
  p.kv_starts = in.tensor("kv_starts");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(move_kv, attngen::binding::read_move)
ATTNGEN_BIND(compact_kv, attngen::binding::read_compact)
