#pragma once

#include "warp_model.h"

namespace attngen::ptx {

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - model::shared;
}
inline uint4 load_shared(uint32_t address) { return model::load<uint4>(address); }
inline uint32_t load_shared_word(uint32_t address) { return model::load<uint32_t>(address); }
inline void store_shared(uint32_t address, uint4 x) { std::memcpy(model::shared + address, &x, sizeof x); }

}  // namespace attngen::ptx
