// Divides the workspace among a call's launches, before its address is known.
#pragma once

#include "device/arithmetic.h"
#include "host/call.h"

namespace attngen::attention {

template <class T>
struct Reserved {
  size_t offset = 0;

  T* in(const Call& call) const { return reinterpret_cast<T*>(static_cast<char*>(call.workspace) + offset); }
};

class WorkspaceLayout {
 public:
  template <class T>
  void reserve(Reserved<T>& place, size_t count = 1) {
    place.offset = round_up(bytes_, kLineBytes);
    bytes_ = place.offset + count * sizeof(T);
  }
  size_t bytes() const { return bytes_; }

 private:
  static constexpr size_t kLineBytes = 128;

  size_t bytes_ = 0;
};

}  // namespace attngen::attention
