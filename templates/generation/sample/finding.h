// The first bad value that a thread has met among a request's. Noting one takes no branch, so the loads of
// many values are in flight together.
#pragma once

#include "device/alarm.h"

namespace attngen::sample {

constexpr int kNoToken = -1;

class Finding {
 public:
  HOST_DEVICE explicit operator bool() const { return demand_ != Demand::met; }

  HOST_DEVICE void require(bool holds, Demand demand, int value) { note(holds, demand, false, value); }
  HOST_DEVICE void require_within(Demand demand, int value, int least, int most = INT32_MAX) {
    require((least <= value) & (value <= most), demand, value);
  }
  HOST_DEVICE void require_within(Demand demand, float value, float least, float most = FLT_MAX) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    note((least <= value) & (value <= most), demand, true, bits);
  }

  // Returns whether there was anything to report.
  HOST_DEVICE bool report(const Alarm& alarm, int request) const {
    if (!*this) return false;
    float real;
    memcpy(&real, &bits_, sizeof real);
    is_real_ ? alarm.raise_real(demand_, request, real) : alarm.raise(demand_, request, bits_);
    return true;
  }

 private:
  HOST_DEVICE void note(bool holds, Demand demand, bool is_real, int32_t bits) {
    if (!holds & !*this) demand_ = demand, is_real_ = is_real, bits_ = bits;
  }

  Demand demand_ = Demand::met;
  bool is_real_ = false;
  int32_t bits_ = 0;
};

HOST_DEVICE void inspect_filters(int top_k, float top_p, float min_p, Finding& finding) {
  finding.require_within(Demand::top_k, top_k, 0);
  finding.require_within(Demand::top_p, top_p, 0.f, 1.f);
  finding.require_within(Demand::min_p, min_p, 0.f, 1.f);
}

}  // namespace attngen::sample
