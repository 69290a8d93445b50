// What `find_shared_prefixes` says of a batch: int32 [batch, 2], a Claim for each request.
//
// Requests with equal claims make a group, whose first `keys` keys lie in the same pages. But claims are only
// advice, and may be stale or junk. Whoever acts on one first compares the request's row of the page table
// with that of the group's first request, and attends the request alone if they differ. So a wrong claim
// costs time, and neither changes a result nor raises an alarm.
#pragma once

#include "device/views.h"

namespace attngen::shared {

constexpr int kMostRequests = 1024;  // a larger batch has no groups
constexpr int kFewestKeys = 256;     // that are worth sharing

struct Claim {
  int group;  // any number in [0, batch), or -1 for a request that shares nothing
  int keys;   // whole pages; 0 if it shares nothing

  HOST_DEVICE static Claim of(const IndexTable& claims, int request) {
    return {claims.at(request, 0), claims.at(request, 1)};
  }
  HOST_DEVICE bool is_made(int batch) const {
    return uint32_t(group) < uint32_t(batch) && keys >= kFewestKeys;
  }
};

}  // namespace attngen::shared
