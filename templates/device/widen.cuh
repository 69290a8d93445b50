// Turns quantised channels into 16-bit floats, exactly. Per-head scales are left to the softmax and the
// output.
#pragma once

#include "device/ptx/numbers.cuh"

namespace attngen {

template <Dtype kDtype>
class Widen {
 public:
  // Eight 8-bit channels.
  template <KvDtype kFormat>
  DEVICE static uint4 bytes(uint32_t low, uint32_t high, Fp8Widening fp8 = E4m3::widening(kDtype)) {
    const auto pair = [&](uint32_t word, uint32_t selector) {
      const uint32_t extended = ptx::permute_bytes(word, 0, selector);
      return kFormat == KvDtype::fp8 ? from_fp8(extended, fp8) : from_int8(extended);
    };
    return {pair(low, 0x9180), pair(low, 0xb3a2), pair(high, 0x9180), pair(high, 0xb3a2)};
  }

  // Eight e2m1 channels, times their e4m3 block scale.
  DEVICE static uint4 nibbles(uint32_t word, uint32_t block_scale) {
    const uint32_t scale = from_fp8(ptx::permute_bytes(block_scale, 0, 0x8080), E4m3::widening(kDtype));
    const auto pair = [&](uint32_t selector) {
      return ptx::multiply_pairs<kDtype>(from_e2m1(ptx::permute_bytes(word, word >> 4, selector)), scale);
    };
    return {pair(0x0400), pair(0x0501), pair(0x0602), pair(0x0703)};
  }

  // Byte `index` of each half of a word.
  template <KvDtype kFormat>
  DEVICE static uint32_t byte_of_halves(uint32_t word, int index, Fp8Widening fp8) {
    if constexpr (kFormat == KvDtype::int8) return from_int8(word >> 8 * index);
    return from_fp8(ptx::permute_bytes(word, 0, index ? 0xb391 : 0xa280), fp8);
  }

  // Nibble `index` of each half of a word, times its half of `nibble_scales`, over kNibbleFactor. The scales
  // make up for as much of the exponents' different biases as they can hold, which saves a multiplication.
  static constexpr float kNibbleFactor = 128;
  DEVICE static uint32_t nibble_of_halves(uint32_t word, int index, uint32_t scales) {
    constexpr int kShift = kMantissaBits - 1;
    const int low = index % 2 * 4;
    const uint32_t byte = word >> index / 2 * 8, nibbles = byte & both(15 << low);
    const uint32_t to_magnitude = 1 << (kShift - low), to_sign = 1 << (12 - low);
    // One product makes two copies of a nibble, but in fp16 they would overlap.
    const uint32_t moved = kDtype == Dtype::bf16
                               ? nibbles * (to_magnitude + to_sign) & both(0x8000 | 7 << kShift)
                               : nibbles * to_magnitude + (byte & both(8 << low)) * (to_sign - to_magnitude);
    return ptx::multiply_pairs<kDtype>(moved, scales);
  }
  // Of two sign-extended e4m3 bytes. Any byte gives a finite scale.
  DEVICE static uint32_t nibble_scales(uint32_t bytes) {
    return ptx::multiply_pairs<kDtype>(from_fp8(bytes, E4m3::widening(kDtype)), power_of_two(kBias - 8));
  }

 private:
  static constexpr int kMantissaBits = kDtype == Dtype::fp16 ? 10 : 7,
                       kBias = kDtype == Dtype::fp16 ? 15 : 127;

  DEVICE static constexpr uint32_t both(uint32_t half) { return half * 0x10001; }
  DEVICE static constexpr uint32_t power_of_two(int exponent) {
    return both((kBias + exponent) << kMantissaBits);
  }

  DEVICE static uint32_t from_fp8(uint32_t sign_extended, Fp8Widening fp8) {
    return ptx::multiply_pairs<kDtype>(sign_extended * fp8.shifter & fp8.mask, fp8.factors);
  }
  DEVICE static uint32_t from_e2m1(uint32_t low_nibbles) {
    constexpr int kShift = kMantissaBits - 1;
    const uint32_t moved = (low_nibbles & both(7)) << kShift | (low_nibbles << 12 & both(0x8000));
    return ptx::multiply_pairs<kDtype>(moved, power_of_two(kBias - 1));
  }

  // With m the power of two whose last place is 1: (m + low seven bits) - (m + 128 * sign).
  DEVICE static uint32_t from_int8(uint32_t bytes) {
    constexpr uint32_t kM = power_of_two(kMantissaBits), kMinusOne = power_of_two(0) | both(0x8000);
    return ptx::fma_pairs<kDtype>((bytes & both(0x80)) | kM, kMinusOne, (bytes & both(0x7f)) | kM);
  }
};

}  // namespace attngen
