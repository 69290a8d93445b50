#include "host/table/gate.h"

#include <dlfcn.h>

#include <fstream>
#include <utility>
#include <vector>

namespace attngen::gate {
namespace {

struct Pass {
  std::string kernel, card;
};

thread_local bool tries_unverified = false;
thread_local const Kernel* refused_kernel = nullptr;
thread_local const char* refused_card = nullptr;

// The format is described in the generator's build/record.py. A record of another version or library holds
// nothing.
std::vector<Pass> read_record() {
  Dl_info library;
  if (!dladdr(reinterpret_cast<void*>(&read_record), &library)) return {};
  const std::string path = library.dli_fname;
  std::ifstream record(path + ".verified");
  std::string heading, timings;
  std::getline(record, heading);
  if (heading != "attngen verified 1\t" + path.substr(path.rfind('/') + 1)) return {};
  std::vector<Pass> passes;
  for (Pass pass; std::getline(record, pass.kernel, '\t') && std::getline(record, pass.card, '\t') &&
                  std::getline(record, timings);) {
    passes.push_back(pass);
  }
  return passes;
}

}  // namespace

bool admits(const Kernel& kernel, const Target& target) {
  static const std::vector<Pass>& passes = *new std::vector<Pass>(read_record());  // outlives exit handlers
  if (tries_unverified) return true;
  for (const Pass& pass : passes) {
    if (pass.kernel == kernel.name && (!target.card || pass.card == target.card)) return true;
  }
  if (!refused_kernel) refused_kernel = &kernel, refused_card = target.card;
  return false;
}

std::string why_held_back(const Kernel& kernel, const char* card) {
  return std::string(kernel.name) +
         " is held back until `gen-kernels verify` has passed it, for this library, on " +
         (card ? std::string("a card of the type ") + card : "such a card") + ".";
}

std::string take_reason() {
  const Kernel* kernel = std::exchange(refused_kernel, nullptr);
  return kernel ? why_held_back(*kernel, refused_card) : "";
}

}  // namespace attngen::gate

void attngen_private_try_unverified(int32_t on) { attngen::gate::tries_unverified = on; }
