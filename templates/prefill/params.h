// What the prefill kernels are launched with.
#pragma once

#include "prefill/hopper/key_boxes.h"
#include "prefill/schedule.h"

namespace attngen::prefill {

namespace portable {

struct Params {
  Problem problem;
  Schedule schedule;
};

}  // namespace portable

namespace hopper {

struct Params {
  TensorMap q;
  KeyMap k, v;  // unset for the gathering loader
  Problem problem;
  Schedule schedule;
  int box_keys;
};

}  // namespace hopper

}  // namespace attngen::prefill
