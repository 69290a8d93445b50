// Only what products.cuh needs to be parsed.
#pragma once

#include "device/options.h"

namespace attngen::ptx {

struct Descriptor {
  Descriptor(uint32_t, uint32_t);
  uint64_t at(uint32_t) const;
};
void pin(auto&);
void wgmma_fence();
void wgmma_commit();
template <int>
void wgmma_wait();
template <Dtype, bool>
void wgmma(auto&&...);

}  // namespace attngen::ptx
