// How a kernel tells the host of a bad value, such as a page outside the cache: it writes to host memory,
// which the next call reads without waiting. Keeping the value from doing harm is the kernel's own job.
#pragma once

#include <cfloat>
#include <cstdint>
#include <cstring>

#include "device/macros.h"
#include "generated/demands.h"

namespace attngen {

constexpr int kEveryRequest = -1;  // for a value that all requests share

// One store writes it whole, so kernels need no atomics on host memory, which few machines have.
struct alignas(16) Report {
  struct alignas(8) Subject {
    Demand demand;  // met: there is no report
    uint8_t operation;
    bool is_real;
    int32_t request;
  } subject;
  int64_t value;  // the bits of a float, if it is real
};

// A page of host memory that one context's kernels can write.
struct alignas(4096) Mailbox {
  static constexpr uint32_t kSlots = 255;

  uint32_t has_reports;
  Report reports[kSlots];
};

struct Alarm {
  Mailbox* mailbox;
  uint32_t operation;

  // Any thread may call these, for any number of values. They are slow: keep them behind the failed check.
  HOST_DEVICE void raise(Demand demand, int request, int64_t value) const {
    post(demand, false, request, value);
  }
  HOST_DEVICE void raise_real(Demand demand, int request, float value) const {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    post(demand, true, request, bits);
  }

 private:
  // A request's reports of one kind share a slot, so a flood of them leaves room for other requests'.
  HOST_DEVICE void post(Demand demand, bool is_real, int request, int64_t value) const {
    Report* slot = mailbox->reports + (uint32_t(request) + 64 * uint32_t(demand)) % Mailbox::kSlots;
#ifdef __CUDA_ARCH__
    asm volatile(
        "st.volatile.global.v4.b32 [%0], {%1, %2, %3, %4};\n"
        "st.release.sys.global.b32 [%5], 1;" ::"l"(slot),
        "r"(uint32_t(demand) | operation << 16 | uint32_t(is_real) << 24), "r"(request), "r"(uint32_t(value)),
        "r"(uint32_t(value >> 32)), "l"(&mailbox->has_reports));
#else
    *slot = {{demand, uint8_t(operation), is_real, request}, value};
    mailbox->has_reports = 1;
#endif
  }
};

HOST_DEVICE bool is_positive_and_finite(float scale) { return scale > 0 && scale <= FLT_MAX; }

}  // namespace attngen
