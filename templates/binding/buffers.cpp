#include "attngen/buffers.h"

#include <cstring>

#include "binding/binding.h"

namespace attngen::binding {
namespace {

// In the order of the Python package's operations.
void read_fill(Arguments& in, attngen_fill_params& p) {
  p.buffer = in.tensor("buffer");
  p.slots = in.tensor("slots");
  p.values = in.tensor("values");
  p.element_bytes = in.integer("element_bytes");
  int32_t words[4];
  for (int32_t& word : words) word = in.integer("value");
  std::memcpy(p.value, words, sizeof(words));
}

void read_gather(Arguments& in, attngen_gather_batch_params& p) {
  p.buffer = in.tensor("buffer");
  p.slots = in.tensor("slots");
  p.out = in.tensor("out");
  p.element_bytes = in.integer("element_bytes");
  p.zeroes_skipped = in.flag("zeroes_skipped");
}

void read_copy(Arguments& in, attngen_copy_batch_params& p) {
  p.source = in.tensor("source");
  p.target = in.tensor("target");
  p.source_offsets = in.tensor("source_offsets");
  p.target_offsets = in.tensor("target_offsets");
  p.sizes = in.tensor("sizes");
  p.element_bytes = in.integer("element_bytes");
}

void read_tile(Arguments& in, attngen_tile_beams_params& p) {
  p.rows = in.tensor("rows");
  p.out = in.tensor("out");
  p.beams = in.integer("beams");
  p.first_beam_only = in.flag("first_beam_only");
  p.element_bytes = in.integer("element_bytes");
}

void read_merge_logits(Arguments& in, attngen_merge_logits_params& p) {
  p.out = in.tensor("out");
  const std::vector<attngen_tensor>& fragments = in.tensors("fragments");
  p.fragments = fragments.data();
  p.count = int32_t(fragments.size());
  p.first_slot = in.integer("first_slot");
  p.first_step = in.integer("first_step");
  p.element_bytes = in.integer("element_bytes");
}

}  // namespace
}  // namespace attngen::binding

ATTNGEN_BIND(fill, attngen::binding::read_fill)
ATTNGEN_BIND(gather_batch, attngen::binding::read_gather)
ATTNGEN_BIND(copy_batch, attngen::binding::read_copy)
ATTNGEN_BIND(tile_beams, attngen::binding::read_tile)
ATTNGEN_BIND(merge_logits, attngen::binding::read_merge_logits)
