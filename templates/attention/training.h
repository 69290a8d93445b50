#pragma once

#include "host/error.h"
#include "host/kernel.h"

namespace attngen::attention {

// As `require_kernel`, for one that the default spec leaves out. `what` is that which needs it.
template <class Key>
const Kernel& require_training_kernel(const char* what, const Key& key, const Target& target) {
  try {
    return require_kernel(key, target);
  } catch (const Error& miss) {
    fail(miss.status(), what, " needs kernels that the default spec leaves out, and `gen-kernels --sm ",
         target.sm, " --spec training` builds. ", miss.what());
  }
}

}  // namespace attngen::attention
