// The CUDA driver, opened at first use so that the library loads where there is none.
// Every function expects the call's context to be current, and throws on failure.
#pragma once

#include <cstdint>

#include "device/tensor_map.h"
#include "host/call.h"

namespace attngen::driver {

struct Launch {
  unsigned blocks;
  int threads, shared_bytes;
  const char* entry_suffix = "";   // a literal; picks another entry point of the same cubin
  bool overlaps_previous = false;  // programmatic dependent launch; ignored before SM90
  unsigned cluster_blocks = 1;     // divides `blocks`; more than 1 needs SM90
};

// Loads the kernel at first use. Each entry point takes one struct by value.
void launch(const Kernel& kernel, const Launch& launch, const void* params, const Call& call);

// The most blocks that a cluster of this launch may have; 1 before SM90. A partition may allow few.
int largest_cluster(const Kernel& kernel, const Launch& launch, const Target& target);

void zero_words(void* words, size_t count, const Call& call);

// A tiled view, with zeros out of bounds. Innermost axis first.
struct TensorMapShape {
  const void* base;
  int rank;
  uint64_t sizes[5];
  uint64_t byte_strides[4];  // of axes 1 and up
  uint32_t box[5];
  int element_bytes = 2;    // 1, 2 or 4
  int swizzle_bytes = 128;  // 0, 32, 64 or 128
};

TensorMap tensor_map(const TensorMapShape& shape);

}  // namespace attngen::driver
