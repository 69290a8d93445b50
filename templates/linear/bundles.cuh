// Loads and stores of bundles. `present` has a bit for each element that exists, and at least one.
#pragma once

#include "linear/bundles.h"
#include "linear/elements.cuh"

namespace attngen::linear {

DEVICE unsigned leading_elements(int count) { return (1u << lesser(count, kBundle)) - 1; }

// A packed bundle of a 16-bit dtype.
struct alignas(8) Pairs {
  uint32_t low, high;
};

struct alignas(16) Bundle {
  float values[kBundle];

  DEVICE static Bundle all(float value) { return {{value, value, value, value}}; }

  DEVICE static Bundle from(Real dtype, Pairs pairs) {
    const float2 low = unpack(dtype, pairs.low), high = unpack(dtype, pairs.high);
    return {{low.x, low.y, high.x, high.y}};
  }

  DEVICE Pairs to_pairs(Real dtype) const {
    return {pack(dtype, values[0], values[1]), pack(dtype, values[2], values[3])};
  }

  DEVICE void store(const Bundles& tensor, char* address, unsigned present) const {
    if (!tensor.is_packed) {
      NO_UNROLL
      for (Bundle rest = *this; present; present >>= 1, address += tensor.step) {
        store_one(tensor.dtype, address, rest.values[0]);
        rest = {{rest.values[1], rest.values[2], rest.values[3]}};
      }
    } else if (tensor.dtype == Real::fp32) {
      *reinterpret_cast<Bundle*>(address) = *this;
    } else {
      *reinterpret_cast<Pairs*>(address) = to_pairs(tensor.dtype);
    }
  }
};

// A bundle as it was loaded. Converting it waits for the load, so fetch several before converting any.
struct Fetched {
  Chunk bits{};  // zeros, for what is absent

  DEVICE void fetch(const Bundles& tensor, const char* address, unsigned present) {
    if (!tensor.is_packed) {
      UNROLL
      for (int i = 0; i < kBundle; ++i, address += tensor.step) {
        if (!(present >> i & 1)) continue;
        bits.words[i] = tensor.dtype == Real::fp32 ? *reinterpret_cast<const uint32_t*>(address)
                                                   : *reinterpret_cast<const uint16_t*>(address);
      }
    } else if (tensor.dtype == Real::fp32) {
      bits = *reinterpret_cast<const Chunk*>(address);
    } else {
      const Pairs pairs = *reinterpret_cast<const Pairs*>(address);
      bits.words[0] = pairs.low, bits.words[1] = pairs.high;
    }
  }

  DEVICE Bundle converted(const Bundles& tensor) const {
    const auto& [a, b, c, d] = bits.words;
    if (tensor.dtype == Real::fp32)
      return {{__uint_as_float(a), __uint_as_float(b), __uint_as_float(c), __uint_as_float(d)}};
    return Bundle::from(tensor.dtype, tensor.is_packed ? Pairs{a, b} : Pairs{a | b << 16, c | d << 16});
  }
};

DEVICE Bundle load_bundle(const Bundles& tensor, const char* address, unsigned present) {
  Fetched fetched;
  fetched.fetch(tensor, address, present);
  return fetched.converted(tensor);
}

DEVICE float logistic(float x) {
  constexpr float kLog2E = 1.44269504f;
  return ptx::reciprocal(1 + ptx::exp2(-kLog2E * x));
}

}  // namespace attngen::linear
