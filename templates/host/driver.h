// The CUDA driver, opened at first use so that the library loads where there is none.
// Every function expects the call's device to be current, and throws on failure.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "host/call.h"

namespace attngen::driver {

struct Launch {
  unsigned blocks;
  int threads, shared_bytes;
  const char* entry_suffix = "";   // a literal; picks another entry point of the same cubin
  bool overlaps_previous = false;  // programmatic dependent launch; ignored before SM90
};

// Loads the kernel at first use. Each entry point takes one struct by value.
void launch(const Kernel& kernel, const Launch& launch, const void* params, const Call& call);

void zero_words(void* words, size_t count, const Call& call);

// A tiled view of 16-bit elements, with the 128-byte swizzle and zeros out of bounds. Innermost axis first.
struct TensorMapShape {
  const void* base;
  int rank;
  uint64_t sizes[5];
  uint64_t byte_strides[4];  // of axes 1 and up
  uint32_t box[5];
};

CUtensorMap tensor_map(const TensorMapShape& shape);

}  // namespace attngen::driver
