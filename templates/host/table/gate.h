// Keeps kernels that have never run on their hardware from being dispatched, until `gen-kernels verify` has
// passed them on a card of the same type. Its record lies beside the library, and is read once.
#pragma once

#include <string>

#include "attngen/core.h"
#include "host/kernel.h"

namespace attngen::gate {

inline bool applies_to(const Kernel& kernel) { return kernel.backend == Backend::blackwell; }

// If not, the kernel is remembered for `take_reason`.
bool admits(const Kernel& kernel, const Target& target);

// `card` may be null.
std::string why_held_back(const Kernel& kernel, const char* card);

// Why this thread was last refused a kernel, or nothing if it has not been since the last call.
std::string take_reason();

}  // namespace attngen::gate

// For `gen-kernels verify` alone: while `on`, this thread gets such kernels unverified.
extern "C" ATTNGEN_API void attngen_private_try_unverified(int32_t on);
