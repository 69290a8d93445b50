// The dispatch tables. Their rows, and each family's typed lookup in "generated/keys.h", are generated.
#pragma once

#include <cstdint>

#include "attngen/core.h"
#include "device/options.h"
#include "host/kernel.h"

namespace attngen::table {

template <class T>
struct List {
  const T* items = nullptr;
  int size = 0;

  constexpr List() = default;
  template <int N>
  constexpr List(const T (&array)[N]) : items(array), size(N) {}

  const T* begin() const { return items; }
  const T* end() const { return items + size; }
};

// A bit for each value of each axis of a family, in the order of `Family::axes`.
__extension__ using ValueSet = unsigned __int128;

constexpr ValueSet value_set(uint64_t high, uint64_t low) { return ValueSet{high} << 64 | low; }

struct Axis {
  const char* name;
  List<const char*> values;  // as a spec spells them
  int implied;               // the value that a spec gets by leaving the axis out, or -1
};

struct Row {
  ValueSet serves;
  int first_card_sm;  // a kernel has a further row for later cards that hold fewer of its blocks
  Kernel kernel;
};

struct Family {
  const char* name;
  List<Axis> axes;  // all but sm and head_dim
  bool has_head_dim;
  List<Row> rows;               // in dispatch order
  List<int> sms_by_backend[4];  // what gen-kernels can build, indexed by Backend
};

extern const List<const Family*> kFamilies;

// One point of a family's matrix.
struct Variant {
  ValueSet values;  // one bit of each axis
  HeadDim head_dim;
};

// The bit of `value` on the axis that has these values and starts at `first_bit`. A value that the axis lacks
// gives all bits, which no row serves.
template <class T, int N>
constexpr ValueSet bit_of(T value, const T (&values)[N], int first_bit) {
  for (int i = 0; i < N; ++i) {
    if (values[i] == value) return ValueSet{1} << (first_bit + i);
  }
  return ~ValueSet{0};
}

const Kernel* find(const Family& family, const Variant& variant, const Target& target);

// Throws ATTNGEN_NO_KERNEL, with the remedy, where `find` has nothing.
const Kernel& require(const Family& family, const Variant& variant, const Target& target);

}  // namespace attngen::table

// For gen-kernels and the tests alone. `values` has an index for each of the family's axes in the manifest.
// Sets `answer` to the kernel's name or to why there is none, valid until this thread's next query.
extern "C" ATTNGEN_API attngen_status attngen_private_dispatch(const char* family, const int32_t* values,
                                                               int32_t dim_qk, int32_t dim_v, int32_t sm,
                                                               int32_t backend, const char** answer);
