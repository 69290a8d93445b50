// Refuses a call that would write over one of its own tensors.
#pragma once

#include "host/tensor.h"

namespace attngen {

// Whether a byte belongs to both. Views that interleave, as slices of one projection do, share none. Neither
// do absent tensors, nor those of a plan.
bool overlap(const Tensor& a, const Tensor& b);

// Whether they have the same elements in the same places.
bool is_same_view(const Tensor& a, const Tensor& b);

template <class... Others>
void require_apart(const Tensor& written, const Others&... others) {
  if (!written) return;
  (require(!overlap(written, others), written.name(), " is written, so it must not overlap ", others.name()),
   ...);
}

}  // namespace attngen
