// Which weights dropout keeps: a hash of the seed, the sequence, the head, the query and the key. A lane may
// ask for any of them, so the backward pass gets the same answers from tiles that lie the other way.
#pragma once

#include "attention/problem.h"

namespace attngen::attention {

class Dropout {
 public:
  // Counts queries from `token`, and keys from `key`.
  HOST_DEVICE Dropout(const Problem& problem, int sequence, int head, int token, int key)
      : threshold_(uint32_t(problem.dropout * 0x1p32f)) {
    uint64_t bits =
        mixed(mixed(uint64_t(*problem.dropout_seed)) + (uint64_t(sequence) << 32 | uint32_t(head)));
    x_ = uint32_t(bits) + token * kTokenX + key * kKeyX;
    y_ = uint32_t(bits >> 32) + token * kTokenY + key * kKeyY;
  }

  HOST_DEVICE bool keeps(int token, int key) const {
    const uint64_t product =
        uint64_t(x_ + token * kTokenX + key * kKeyX) * (y_ + token * kTokenY + key * kKeyY);
    return (uint32_t(product) ^ uint32_t(product >> 32)) * kSpread >= threshold_;
  }

 private:
  // The four strides make a matrix with an odd determinant, so no two weights of a head share x and y.
  static constexpr uint32_t kTokenX = 0x9e3779b1, kKeyX = 0x85ebca77, kTokenY = 0xc2b2ae3e,
                            kKeyY = 0x27d4eb2f, kSpread = 0x2c1b3c6d;

  // SplitMix64's step
  HOST_DEVICE static uint64_t mixed(uint64_t x) {
    x += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  uint32_t threshold_, x_, y_;
};

}  // namespace attngen::attention
