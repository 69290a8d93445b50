// A variant's mask over a rectangle of queries and keys, by interval arithmetic. Each operation of
// operations.cuh on ints and truths has its counterpart here, which bounds all results that it can give.
#pragma once

#include <climits>

#include "attention/parts/tile.h"
#include "attention/variant/operations.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::attention::bounds {

struct Ints {
  int low, high;  // both included

  DEVICE bool is_one() const { return low == high; }
};

struct Truths {
  bool always, sometimes;  // the first may be missed, and the second wrongly feared
};

DEVICE Ints just(int value) { return {value, value}; }
DEVICE Ints any_int() { return {INT_MIN, INT_MAX}; }
DEVICE Truths undecided() { return {false, true}; }

// A result that may wrap around may be anything.
DEVICE Ints between(int64_t low, int64_t high) {
  return low < INT_MIN || high > INT_MAX ? any_int() : Ints{int(low), int(high)};
}

// For an operation that is monotonic in each operand.
template <class Operation>
DEVICE Ints at_corners(Ints a, Ints b, Operation operation) {
  int64_t low = INT64_MAX, high = INT64_MIN;
  NO_UNROLL
  for (int corner = 0; corner < 4; ++corner) {
    const int64_t result = operation(corner % 2 ? a.high : a.low, corner / 2 ? b.high : b.low);
    low = attngen::lesser(low, result), high = attngen::greater(high, result);
  }
  return between(low, high);
}

DEVICE Ints add(Ints a, Ints b) { return between(int64_t{a.low} + b.low, int64_t{a.high} + b.high); }
DEVICE Ints subtract(Ints a, Ints b) { return between(int64_t{a.low} - b.high, int64_t{a.high} - b.low); }
DEVICE Ints negate(Ints a) { return subtract(just(0), a); }
DEVICE Ints multiply(Ints a, Ints b) {
  return at_corners(a, b, [](int64_t x, int64_t y) { return x * y; });
}
DEVICE Ints minimum(Ints a, Ints b) {
  return {operations::minimum(a.low, b.low), operations::minimum(a.high, b.high)};
}
DEVICE Ints maximum(Ints a, Ints b) {
  return {operations::maximum(a.low, b.low), operations::maximum(a.high, b.high)};
}
DEVICE Ints absolute(Ints a) {
  return a.low == INT_MIN ? any_int() : maximum(maximum(a, negate(a)), just(0));
}

DEVICE Ints floor_divide(Ints a, Ints b) {
  return b.low > 0 ? at_corners(a, b, operations::floor_divide) : any_int();
}
DEVICE Ints remainder(Ints a, Ints b) {
  if (b.low <= 0) return any_int();
  const int first = operations::remainder(a.low, b.low);
  const int64_t last = int64_t{first} + a.high - a.low;
  return b.is_one() && last < b.low ? Ints{first, int(last)} : Ints{0, b.high - 1};
}

DEVICE Ints bit_and(Ints a, Ints b) {
  if (a.is_one() && b.is_one()) return just(a.low & b.low);
  if (a.low < 0 && b.low < 0) return any_int();
  return {0, operations::minimum(a.low < 0 ? INT_MAX : a.high, b.low < 0 ? INT_MAX : b.high)};
}
DEVICE Ints bit_or(Ints a, Ints b) { return a.is_one() && b.is_one() ? just(a.low | b.low) : any_int(); }
DEVICE Ints bit_xor(Ints a, Ints b) { return a.is_one() && b.is_one() ? just(a.low ^ b.low) : any_int(); }

DEVICE Truths logical_not(Truths a) { return {!a.sometimes, !a.always}; }
DEVICE Truths logical_and(Truths a, Truths b) { return {a.always && b.always, a.sometimes && b.sometimes}; }
DEVICE Truths logical_or(Truths a, Truths b) { return {a.always || b.always, a.sometimes || b.sometimes}; }

DEVICE Truths less(Ints a, Ints b) { return {a.high < b.low, a.low < b.high}; }
DEVICE Truths greater(Ints a, Ints b) { return less(b, a); }
DEVICE Truths less_equal(Ints a, Ints b) { return logical_not(less(b, a)); }
DEVICE Truths greater_equal(Ints a, Ints b) { return logical_not(less(a, b)); }
DEVICE Truths not_equal(Ints a, Ints b) { return logical_or(less(a, b), less(b, a)); }
DEVICE Truths equal(Ints a, Ints b) { return logical_not(not_equal(a, b)); }

DEVICE Ints either(Ints a, Ints b) { return {minimum(a, b).low, maximum(a, b).high}; }
DEVICE Truths either(Truths a, Truths b) { return {a.always && b.always, a.sometimes || b.sometimes}; }

template <class Bounds>
DEVICE Bounds where(Truths condition, Bounds a, Bounds b) {
  return condition.always ? a : condition.sometimes ? either(a, b) : b;
}

// What the names in an expression stand for. A whole warp has the same queries, and each lane its own keys.
struct Rectangle {
  const VariantArguments& arguments;
  const Sequence& sequence;
  Query first, last;
  Ints keys;

  DEVICE Ints q_pos() const { return {sequence.prefix() + first.token, sequence.prefix() + last.token}; }
  DEVICE Ints k_pos() const { return keys; }
  DEVICE Ints head() const { return {first.head, last.head}; }
  DEVICE Ints request() const { return just(sequence.index); }
  DEVICE Ints q_len() const { return just(sequence.q_len); }
  DEVICE Ints kv_len() const { return just(sequence.kv_len); }

  DEVICE Ints of_request(int array) const { return just(arguments.arrays[array].at<int>(0, sequence.index)); }
  DEVICE Ints of_head(int array) const { return by_the_warp(array, 0, head()); }
  DEVICE Ints of_query(int array) const {
    return by_the_warp(array, sequence.index,
                       {sequence.q_first + first.token, sequence.q_first + last.token});
  }
  DEVICE Ints of_key(int array) const { return of_entries<4>(array, sequence.index, keys, 1); }

 private:
  template <int kLoadsAtOnce>
  DEVICE Ints of_entries(int array, int row, Ints indices, int stride) const {
    Ints found = {INT_MAX, INT_MIN};
#pragma unroll kLoadsAtOnce
    for (int index = indices.low; index <= indices.high; index += stride)
      found = either(found, just(arguments.arrays[array].at<int>(row, index)));
    return found;
  }

  DEVICE Ints by_the_warp(int array, int row, Ints indices) const {
    const Ints mine = of_entries<1>(array, row, {indices.low + ptx::lane(), indices.high}, 32);
    return {__reduce_min_sync(ptx::kAllLanes, mine.low), __reduce_max_sync(ptx::kAllLanes, mine.high)};
  }
};

}  // namespace attngen::attention::bounds
