// What every operation is given and what it answers, behind the C interface.
#pragma once

#include <cstddef>

#include "attngen/core.h"
#include "device/alarm.h"
#include "host/kernel.h"

namespace attngen {

struct Call {
  Target target;
  Context* context;
  void* stream;
  void* workspace;
  size_t workspace_bytes;
  bool needs_planned_workspace;
  bool checks_only;  // launches do nothing
  Alarm alarm;

  // Throws unless the workspace holds `bytes`.
  void require_workspace(size_t bytes) const;
};

struct Plan {
  size_t workspace_bytes = 0;
  int kernel_count = 0;
  const Kernel* kernels[ATTNGEN_MAX_LAUNCHES] = {};

  void add(const Kernel& kernel) { kernels[kernel_count++] = &kernel; }
};

// The plan of an operation that one kernel serves. A call without work launches nothing.
inline Plan single_launch(const Kernel& kernel, bool has_work = true, size_t workspace_bytes = 0) {
  Plan plan{workspace_bytes};
  if (has_work) plan.add(kernel);
  return plan;
}

}  // namespace attngen
