#include "host/checks/overlap.h"

#include <algorithm>

#include "device/arithmetic.h"

namespace attngen {
namespace {

// A stride in bytes, and how often it may be taken.
struct Step {
  int64_t stride, limit;
};

// From the longest stride down to that of single bytes.
class Steps {
 public:
  void add(const Tensor& tensor) {
    add({1, tensor.element_bytes() - 1});
    for (int axis = 0; axis < tensor.ndim(); ++axis)
      if (const int64_t stride = tensor.byte_stride(axis)) add({stride, tensor.size64(axis) - 1});
  }
  const Step* begin() const { return steps_; }

 private:
  void add(Step step) {
    Step* place = std::find_if(steps_, end_, [&](const Step& other) { return other.stride <= step.stride; });
    if (place != end_ && place->stride == step.stride) {
      place->limit += step.limit;
    } else {
      *end_++ = step;
      std::rotate(place, end_ - 1, end_);
    }
  }

  Step steps_[2 * ATTNGEN_MAX_DIMS + 1];
  Step* end_ = steps_;
};

// From the first byte to the last.
int64_t reach(const Tensor& tensor) {
  int64_t elements = 1;
  for (int axis = 0; axis < tensor.ndim(); ++axis)
    elements += tensor.stride(axis) * (tensor.size64(axis) - 1);
  return elements * tensor.element_bytes() - 1;
}

// Whether steps from `step` on, which go `most` far in all, add up to `distance`. Strides that nest leave a
// choice or two at each. Others could leave very many, and count as overlapping once `tries` are spent.
bool adds_up(const Step* step, int64_t most, int64_t distance, int& tries) {
  const auto [stride, limit] = *step;
  if (stride == 1) return distance <= limit;
  most -= stride * limit;
  const int64_t fewest = ceil_div(greater<int64_t>(distance - most, 0), stride);
  for (int64_t count = fewest; count <= lesser(limit, distance / stride); ++count)
    if (--tries < 0 || adds_up(step + 1, most, distance - count * stride, tries)) return true;
  return false;
}

}  // namespace

bool overlap(const Tensor& a, const Tensor& b) {
  if (!a.has_memory() || !b.has_memory()) return false;
  // Forwards from a's first byte and backwards from b's last, the steps must meet.
  const int64_t distance = intptr_t(b.data()) + reach(b) - intptr_t(a.data());
  if (distance < 0) return false;
  const int64_t most = reach(a) + reach(b);
  if (distance > most) return false;
  Steps steps;
  steps.add(a);
  steps.add(b);
  int tries = 1 << 16;
  return adds_up(steps.begin(), most, distance, tries);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (!a || !b || a.data() != b.data() || a.ndim() != b.ndim() || a.element_bytes() != b.element_bytes())
    return false;
  for (int axis = 0; axis < a.ndim(); ++axis)
    if (a.size64(axis) != b.size64(axis) || a.stride(axis) != b.stride(axis)) return false;
  return true;
}

GivenTensors::GivenTensors(Tensors all) {
  for (const Tensor* tensor : all) {
    if (!tensor->has_memory()) continue;
    require(count_ < kMost, "a call may have at most ", kMost, " tensors", kLimit);
    extents_[count_++] = {tensor, intptr_t(tensor->data()), intptr_t(tensor->data()) + reach(*tensor)};
  }
}

void GivenTensors::require_own_memory(const Tensor& written, Tensors may_be, Tensors may_overlap) const {
  if (!written.require_writable().has_memory()) return;
  const intptr_t first = intptr_t(written.data()), last = first + reach(written);
  for (const Extent* other = extents_; other != extents_ + count_; ++other) {
    if (other->tensor == &written || other->last < first || last < other->first) continue;
    const auto is_in = [&](Tensors some) { return std::count(some.begin(), some.end(), other->tensor); };
    if (!is_in(may_overlap) && !(is_in(may_be) && is_same_view(written, *other->tensor)))
      require_apart(written, *other->tensor);
  }
}

}  // namespace attngen
