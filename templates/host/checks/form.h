// Checks of shapes whose sizes have names. The first tensor that has a size decides it for the others.
#pragma once

#include "host/tensor.h"

namespace attngen {

constexpr int64_t kUnknown = -1;  // a named size that no tensor has given

struct Axis {
  constexpr Axis(int64_t& size) : named(&size) {}
  constexpr Axis(int64_t* named, int64_t plus, bool or_one) : named(named), plus(plus), or_one(or_one) {}

  int64_t* named;
  int64_t plus = 0;  // without a name: the size itself, or kUnknown for any
  bool or_one = false;
};

constexpr Axis kAnySize{nullptr, kUnknown, false};
constexpr Axis exactly(int64_t size) { return {nullptr, size, false}; }
constexpr Axis plus_one(int64_t& size) { return {&size, 1, false}; }
constexpr Axis or_one(int64_t& size) { return {&size, 0, true}; }

struct Form {
  const char* text;  // such as "[batch, heads]"
  std::initializer_list<Axis> axes;
};

constexpr Form kOneValue{nullptr, {}};  // with any number of axes

// The tensor must have one of the forms. `hint` ends the message if none has its number of axes.
void require_form(const Tensor& tensor, std::initializer_list<Form> forms, const char* hint = "");

}  // namespace attngen
