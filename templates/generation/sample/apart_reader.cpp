#include "generation/sample/apart_reader.h"

#include "host/checks/overlap.h"

namespace attngen::sample {

Tensor ApartReader::add(const Tensor& tensor, Access access) {
  const bool is_written = access == Access::write;
  if (is_written) tensor.require_writable();
  if (!tensor.has_memory()) return tensor;
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.ndim(); ++axis)
    elements += tensor.stride(axis) * (tensor.size64(axis) - 1);
  const uintptr_t begin = uintptr_t(tensor.data()), end = begin + elements * tensor.element_bytes();
  for (const Seen& other : seen_) {
    if ((begin >= other.end) | (other.begin >= end)) continue;
    if (other.is_written) require_apart(other.tensor, tensor);
    if (is_written) require_apart(tensor, other.tensor);
  }
  seen_.push_back({tensor, begin, end, is_written});
  return tensor;
}

}  // namespace attngen::sample
