// Stands in for the device's special functions on the CPU.
#pragma once

#include <cmath>

#define DEVICE inline

namespace attngen::ptx {

using std::exp2, std::log2, std::tanh;
inline float square_root(float x) { return std::sqrt(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float rounded_reciprocal(float x) { return 1 / x; }

}  // namespace attngen::ptx
