// A kernel's shared object.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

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
  const std::string& describe(Site site) const;
  bool may_race(Site site) const;

  std::vector<std::string> harmless_races;  // as "file:line"

 private:
  mutable std::map<Site, std::string> descriptions_;
};

}  // namespace emulator
