#include "module.h"

#include <dlfcn.h>
#include <link.h>
#include <cstdio>
#include <cstring>

extern "C" void* __tls_get_addr(const size_t (&module_and_offset)[2]);

namespace emulator {

Module::Module(const char* its_path) : path(its_path), handle(dlopen(its_path, RTLD_NOW)) {
  const auto measure = [](dl_phdr_info* object, size_t, void* self) {
    Module& module = *static_cast<Module*>(self);
    if (module.path != object->dlpi_name) return 0;
    module.base = object->dlpi_addr;
    for (auto* segment = object->dlpi_phdr; segment < object->dlpi_phdr + object->dlpi_phnum; ++segment) {
      if (segment->p_type == PT_LOAD) module.image_bytes = segment->p_vaddr + segment->p_memsz;
      if (segment->p_type == PT_TLS) module.static_shared_bytes = segment->p_memsz;
    }
    return 1;
  };
  dl_iterate_phdr(measure, this);
}

unsigned char* Module::static_shared() const {
  size_t id = 0;
  dlinfo(handle, RTLD_DI_TLS_MODID, &id);
  return id ? static_cast<unsigned char*>(__tls_get_addr({id, 0})) : nullptr;
}

Site Module::site() const {
  struct Frame {
    const Frame* caller;
    uintptr_t return_address;
  };
  for (auto* frame = static_cast<const Frame*>(__builtin_frame_address(0)); frame; frame = frame->caller)
    if (frame->return_address - base < image_bytes) return frame->return_address - base - 1;
  return 0;
}

const std::string& Module::describe(Site site) const {
  std::string& lines = descriptions_[site];
  if (!lines.empty()) return lines;
  char line[1024];
  std::snprintf(line, sizeof line, "addr2line -i -s -e '%s' %x", path.c_str(), site);
  if (FILE* output = site ? popen(line, "r") : nullptr) {
    while (std::fgets(line, sizeof line, output))
      if (!std::strstr(line, "builtins.h"))
        lines += (lines.empty() ? "" : " < ") + std::string(line, std::strcspn(line, " \n"));
    pclose(output);
  }
  return lines.empty() ? lines = "an unknown line" : lines;
}

bool Module::may_race(Site site) const {
  for (const std::string& line : harmless_races)
    if ((' ' + describe(site) + ' ').find(' ' + line + ' ') != std::string::npos) return true;
  return false;
}

}  // namespace emulator
