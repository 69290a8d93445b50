// The operations of a variant's expressions. Ints wrap around, and divide as in Python; by 0 they give 0.
#pragma once

#include "device/ptx/numbers.cuh"

namespace attngen::attention::operations {

DEVICE int add(int a, int b) { return unsigned(a) + unsigned(b); }
DEVICE int subtract(int a, int b) { return unsigned(a) - unsigned(b); }
DEVICE int multiply(int a, int b) { return unsigned(a) * unsigned(b); }
DEVICE int negate(int a) { return subtract(0, a); }
DEVICE int absolute(int a) { return a < 0 ? negate(a) : a; }
DEVICE int minimum(int a, int b) { return a < b ? a : b; }
DEVICE int maximum(int a, int b) { return a < b ? b : a; }
DEVICE int bit_and(int a, int b) { return a & b; }
DEVICE int bit_or(int a, int b) { return a | b; }
DEVICE int bit_xor(int a, int b) { return a ^ b; }
DEVICE float to_float(int a) { return float(a); }

// Below zero, floor(a / b) is ~(~a / b). A negative divisor is made positive first.
DEVICE int floor_divide(int a, int b) {
  const bool is_negative = b < 0 ? a > 0 : a < 0;
  const unsigned dividend = b < 0 ? negate(a) : a, divisor = b ? absolute(b) : 1;
  const unsigned flip = is_negative ? ~0u : 0u;
  const int quotient = (dividend ^ flip) / divisor ^ flip;
  return b ? quotient : 0;
}
DEVICE int remainder(int a, int b) { return b ? subtract(a, multiply(floor_divide(a, b), b)) : 0; }

DEVICE float add(float a, float b) { return a + b; }
DEVICE float subtract(float a, float b) { return a - b; }
DEVICE float multiply(float a, float b) { return a * b; }
DEVICE float reciprocal(float a) { return ptx::reciprocal(a); }
DEVICE float negate(float a) { return -a; }
DEVICE float absolute(float a) { return fabsf(a); }
DEVICE float minimum(float a, float b) { return fminf(a, b); }
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE float exp(float a) { return ptx::exp2(a * kLog2E); }
DEVICE float log(float a) { return ptx::log2(a) * 0.6931471805599453f; }
DEVICE float tanh(float a) { return ptx::tanh(a); }

// The correction makes exact quotients and roots exact, on which comparisons rest.
DEVICE float corrected(float estimate, float residual, float factor) {
  const float better = fmaf(residual, factor, estimate);
  return better == better ? better : estimate;  // it is NaN for 0 and infinity
}
DEVICE float divide(float a, float b) {
  const float inverse = reciprocal(b), quotient = a * inverse;
  return corrected(quotient, fmaf(-b, quotient, a), inverse);
}
DEVICE float sqrt(float a) {
  const float root = ptx::square_root(a);
  return corrected(root, fmaf(-root, root, a), 0.5f * reciprocal(root));
}

#define ATTNGEN_COMPARISON(name, sign) \
  template <class T>                   \
  DEVICE bool name(T a, T b) {         \
    return a sign b;                   \
  }
ATTNGEN_COMPARISON(less, <)
ATTNGEN_COMPARISON(less_equal, <=)
ATTNGEN_COMPARISON(greater, >)
ATTNGEN_COMPARISON(greater_equal, >=)
ATTNGEN_COMPARISON(equal, ==)
ATTNGEN_COMPARISON(not_equal, !=)
#undef ATTNGEN_COMPARISON

DEVICE bool logical_and(bool a, bool b) { return a & b; }
DEVICE bool logical_or(bool a, bool b) { return a | b; }
DEVICE bool logical_not(bool a) { return !a; }

template <class T>
DEVICE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

}  // namespace attngen::attention::operations
