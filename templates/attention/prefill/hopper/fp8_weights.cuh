// Three ways from products to e4m3 weights, four at a time. A weight is 2^(product * slope + shift), and at
// most 2^kHeadroom.
#pragma once

#include "device/ptx/numbers.cuh"

namespace attngen::prefill::hopper {

constexpr int kHeadroom = 8;  // as e4m3 ends at 448

struct Exponent {
  float slope, shift;

  DEVICE float of(float product) const { return fmaf(product, slope, shift); }
};

DEVICE float4 exact_weights(float4 products, Exponent exponent) {
  const auto weight = [&](float product) { return ptx::exp2(exponent.of(product)); };
  return {weight(products.x), weight(products.y), weight(products.z), weight(products.w)};
}

// In pairs of fp16, with no use of the unit that takes exponentials. A weight is 2^n times a parabola in the
// rest of its exponent, and within 0.7% before it is rounded.
DEVICE uint32_t codes_by_parabola(float4 products, Exponent exponent) {
  // The exponent's depth below kHeadroom is counted in units so small that fp16 ends at a depth of 23, where
  // 2^n is 0. So rounding to fp16 clamps it, and keeps most digits for the largest weights.
  constexpr float kUnitsInOne = 0x1p12f / (1 + 0x1c1p-10f);
  constexpr uint32_t kMinusUnit = 0x8dc18dc1;
  constexpr uint32_t kRounder =
      0x64176417;  // 1024 + 15 + kHeadroom: leaves 2^n's exponent field in the low bits
  constexpr uint32_t kOne = 0x3c003c00, kMinusOne = 0xbc00bc00, kLinear = 0x39a039a0, kSquare = 0x33ad33ad;
  const Exponent depth = {-kUnitsInOne * exponent.slope, kUnitsInOne * (kHeadroom - exponent.shift)};
  const auto fma = [](uint32_t a, uint32_t b, uint32_t c) { return ptx::fma_pairs<Dtype::fp16>(a, b, c); };
  const auto pair = [&](float low, float high) {
    const uint32_t depths = ptx::pack_finite_fp16(depth.of(low), depth.of(high));
    const uint32_t rounded = fma(depths, kMinusUnit, kRounder);
    const uint32_t rest = fma(depths, kMinusUnit, fma(rounded, kMinusOne, kRounder));
    const uint32_t powers = (rounded - 0x64006400) << 10;
    return ptx::multiply_pairs<Dtype::fp16>(fma(fma(rest, kSquare, kLinear), rest, kOne), powers);
  };
  return ptx::pack_e4m3_from_fp16(pair(products.x, products.y), pair(products.z, products.w));
}

// An e4m3 code is nearly 8 * (log2(value) + 7). Taking it to be just that needs no exponential, and is off by
// up to 3% more than rounding is.
DEVICE uint32_t codes_read_off(float4 products, Exponent exponent) {
  constexpr float kLargestCode = 8 * (kHeadroom + 7), kCentring = 0.46f, kUnitsPlace = 1 << 23;
  const Exponent share = {exponent.slope * (8 / kLargestCode),
                          fmaf(exponent.shift, 8 / kLargestCode, (8 * 7 - kCentring) / kLargestCode)};
  const auto code = [&](float product) {
    return __float_as_uint(fmaf(__saturatef(share.of(product)), kLargestCode, kUnitsPlace));
  };
  return ptx::permute_bytes(code(products.y) * 256 + code(products.x),
                            code(products.w) * 256 + code(products.z), 0x5410);
}

}  // namespace attngen::prefill::hopper
