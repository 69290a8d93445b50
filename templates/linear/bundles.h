// Tensors of any real dtype and any strides, of which a thread takes four neighbouring elements at a time.
#pragma once

#include "linear/elements.h"

namespace attngen::linear {

constexpr int kBundle = 4;

struct Bundles : Reals {
  int64_t step;    // in bytes, between a bundle's elements
  bool is_packed;  // every bundle is whole and aligned, so that one access moves it

  // Along `axis`, in runs of `run` elements that each start a bundle.
  static Bundles of(const Reals& tensor, int axis, int run) {
    const int bytes = bytes_of(tensor.dtype);
    auto starts = reinterpret_cast<uintptr_t>(tensor.data);
    for (int other = 0; other < 4; ++other) starts |= other == axis ? 0 : tensor.strides[other];
    const bool is_aligned = run % kBundle == 0 && starts % (kBundle * bytes) == 0;
    return {tensor, tensor.strides[axis], is_aligned && tensor.strides[axis] == bytes};
  }

  HOST_DEVICE bool is_absent_or_packed() const { return !data || is_packed; }
  HOST_DEVICE bool is_absent_or_packed_as(Real real) const { return !data || (is_packed && dtype == real); }

  // In a kernel's copy of the view, this makes constants of what was checked, and the other cases fold away.
  HOST_DEVICE void assume_packed_as(Real real, int axis) {
    dtype = real, is_packed = true;
    step = strides[axis] = bytes_of(real);
  }
};

}  // namespace attngen::linear
