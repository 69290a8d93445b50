// Python passes a packed tensor whole, in the place of its first part: a view made there costs microseconds.
#pragma once

#include <algorithm>

#include "attngen/attention.h"
#include "binding/binding.h"

namespace attngen::binding {

// Of a tensor of 8 or 16 bits: `count` entries of the axis that lies `from_end` before the end, from `first`
// on.
inline attngen_tensor narrowed(attngen_tensor view, int from_end, int64_t first, int64_t count) {
  const int axis = view.ndim - from_end;
  if (axis < 0 || view.ndim > ATTNGEN_MAX_DIMS || first < 0 || count < 0 || first + count > view.shape[axis])
    throw Failure{"ValueError", "a packed tensor must have the shape of its layout"};
  const int bytes = view.dtype == ATTNGEN_FP8_E4M3 || view.dtype == ATTNGEN_INT8 ? 1 : 2;
  if (view.data) view.data = static_cast<char*>(view.data) + first * view.strides[axis] * bytes;
  view.shape[axis] = count;
  return view;
}

// One part of [..., parts, heads, dim].
inline attngen_tensor unstacked(const attngen_tensor& stacked, int part) {
  attngen_tensor view = narrowed(stacked, 3, part, 1);
  --view.ndim;
  for (int axis = view.ndim - 2; axis < view.ndim; ++axis) {
    view.shape[axis] = view.shape[axis + 1];
    view.strides[axis] = view.strides[axis + 1];
  }
  return view;
}

inline void adapt(attngen_attention_params& p, int64_t kv_heads) {
  if (p.layout == ATTNGEN_LAYOUT_CONTIGUOUS_Q_KV) {
    p.v = unstacked(p.k, 1);
    p.k = unstacked(p.k, 0);
  } else if (p.layout == ATTNGEN_LAYOUT_PACKED_QKV && kv_heads == 0) {
    p.v = unstacked(p.q, 2);
    p.k = unstacked(p.q, 1);
    p.q = unstacked(p.q, 0);
  } else if (p.layout == ATTNGEN_LAYOUT_PACKED_QKV) {
    const int64_t heads = p.q.shape[std::clamp(p.q.ndim, 2, ATTNGEN_MAX_DIMS) - 2] - 2 * kv_heads;
    p.v = narrowed(p.q, 2, heads + kv_heads, kv_heads);
    p.k = narrowed(p.q, 2, heads, kv_heads);
    p.q = narrowed(p.q, 2, 0, heads);
  }
}

}  // namespace attngen::binding
