// Reads a call's tensors, and refuses any that overlaps a written one. A step has hundreds of pairs of them,
// so most are settled by where they begin and end.
#pragma once

#include <vector>

#include "host/tensor.h"

namespace attngen::sample {

enum class Access { read, write };

// The views must outlive it.
class ApartReader {
 public:
  explicit ApartReader(const TensorReader& reader) : plain(reader) { seen_.reserve(kRoom); }

  Tensor optional(const char* name, const attngen_tensor& view, Access access = Access::read) {
    return add(plain.optional(name, view), access);
  }
  Tensor required(const char* name, const attngen_tensor& view, Access access = Access::read) {
    return add(plain.required(name, view), access);
  }
  Tensor add(const Tensor& tensor, Access access);

  const TensorReader& plain;  // for a tensor that may be another

 private:
  static constexpr int kRoom = 16;

  struct Seen {
    Tensor tensor;
    uintptr_t begin, end;
    bool is_written;
  };
  std::vector<Seen> seen_;
};

}  // namespace attngen::sample
