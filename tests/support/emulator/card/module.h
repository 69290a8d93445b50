// A kernel's shared object.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

// A place in the kernel's code, as an offset into its shared object.
using Site = uint32_t;

struct Module {
  std::string path;
  void* handle;
  uintptr_t base = 0, image_bytes = 0, static_shared_bytes = 0;

  explicit Module(const char* path);
  unsigned char* static_shared() const;
  // Where the running thread called the emulator.
  Site site() const;
  // The source lines, from the innermost function outwards.
  std::string describe(Site site) const;
};

}  // namespace emulator
