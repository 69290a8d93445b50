// What the prefill kernels are launched with.
#pragma once

#include "attention/prefill/hopper/key_map.h"
#include "attention/prefill/schedule.h"

namespace attngen::prefill {

struct CombineParams {
  const SplitTile* splits;
  Problem problem;
};

namespace portable {

struct Params {
  Problem problem;
  Schedule schedule;
};

}  // namespace portable

namespace hopper {

struct Params {
  TensorMap q, out;
  KeyMap k, v;  // unset for the gathering loader
  Problem problem;
  Schedule schedule;
};

}  // namespace hopper

}  // namespace attngen::prefill
