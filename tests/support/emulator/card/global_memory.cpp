#include <cstring>
#include <mutex>

#include "../kernel/machine.h"
#include "memory.h"
#include "settings.h"

namespace emulator {
namespace {

struct Range {
  const void* owner;
  uintptr_t start;
  size_t bytes;
  Tenure tenure;

  bool holds(uintptr_t address, size_t count) const {
    return address - start < bytes && address - start + count <= bytes;
  }
};

std::vector<Range>& ranges = *new std::vector<Range>;  // tensors are still freed while the process exits
std::mutex ranges_mutex;
Range latest_hit;
bool has_launched;

template <class Predicate>
void forget_ranges(Predicate is_over) {
  size_t kept = 0;
  for (const Range& range : ranges)
    if (!is_over(range)) ranges[kept++] = range;
  ranges.resize(kept);
}

bool is_constant(uintptr_t address) {
  constexpr size_t kMostParamBytes = 4096;
  return address - uintptr_t(launch.params) < kMostParamBytes ||
         address - launch.module->base < launch.module->image_bytes;
}

bool is_allowed(uintptr_t address, size_t bytes) {
  if (latest_hit.holds(address, bytes)) return true;
  const std::lock_guard lock(ranges_mutex);
  for (size_t i = ranges.size(); i--;)
    if (ranges[i].holds(address, bytes)) return latest_hit = ranges[i], true;
  return false;
}

}  // namespace

void allow_global(const void* owner, uintptr_t start, size_t bytes, Tenure tenure) {
  const std::lock_guard lock(ranges_mutex);
  ranges.push_back({owner, start, bytes, tenure});
}

void forbid_global(const void* owner) {
  const std::lock_guard lock(ranges_mutex);
  forget_ranges([&](const Range& range) { return range.owner == owner; });
}

// The first argument after a launch belongs to the next call.
void note_argument() {
  const std::lock_guard lock(ranges_mutex);
  if (has_launched) forget_ranges([](const Range& range) { return range.tenure == Tenure::borrowed; });
  has_launched = false;
}

void note_launch_end() { has_launched = true, latest_hit = {}; }

unsigned char* global_bytes(uintptr_t address, size_t bytes, uint32_t alignment) {
  if (address & (alignment - 1))
    fail("address %#lx is misaligned for an access that needs %u", address, alignment);
  if (bytes && !is_constant(address)) {
    if (settings.bounds && !is_allowed(address, bytes))
      fail("%zu bytes at %#lx lie outside every tensor of the call", bytes, address);
    if (settings.waits && launch.overlaps_previous && !known_to[own_warp()].previous_kernel_is_done)
      fail("global memory is touched before wait_for_previous_kernel, in a launch that overlaps it");
  }
  return reinterpret_cast<unsigned char*>(address);
}

void wait_for_previous_kernel() { known_to[own_warp()].previous_kernel_is_done = true; }

Words load_global(uint64_t address, int bytes) {
  Words value{};
  std::memcpy(&value, global_bytes(address, bytes, bytes), bytes);
  return value;
}

void store_global(uint64_t address, int bytes, Words value) {
  std::memcpy(global_bytes(address, bytes, bytes), &value, bytes);
}

}  // namespace emulator
