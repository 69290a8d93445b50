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

// The tensors of a call that have memory, and the addresses that each lies between.
class GivenTensors {
 public:
  using Tensors = std::initializer_list<const Tensor*>;

  explicit GivenTensors(Tensors all);
  // `written` overlaps neither itself nor another, but `may_be` the very same view as some.
  void require_own_memory(const Tensor& written, Tensors may_be = {}, Tensors may_overlap = {}) const;

 private:
  struct Extent {
    const Tensor* tensor;
    intptr_t first, last;
  };
  static constexpr int kMost = 64;

  Extent extents_[kMost];
  int count_ = 0;
};

}  // namespace attngen
