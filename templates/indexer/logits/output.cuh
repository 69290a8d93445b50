// From products to logits in memory. Logits and the -inf around them never share an address, so different
// warps write them, in no order.
#pragma once

#include "device/ptx/numbers.cuh"
#include "device/ptx/warp.cuh"
#include "indexer/logits/problem.h"

namespace attngen::indexer {

// sum + weight * ReLU(product). Unlike fmaxf, this ReLU keeps a NaN.
DEVICE float add_head(float sum, float weight, float product) {
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(product));
  return fmaf(weight, product, sum);
}

using Bf16Bits = uint16_t;

struct OutputRow {
  char* key_zero;  // where key 0 would go
  Range keys;

  DEVICE static OutputRow of(const Problem& problem, int row) {
    const Range keys = problem.keys_of(row);
    const int64_t skipped = problem.compresses ? keys.start : 0;
    return {problem.out + row * problem.out_stride - skipped * problem.out_bytes, keys};
  }

  template <class Logit>
  DEVICE void store(int key, float logit) const {
    Logit* address = reinterpret_cast<Logit*>(key_zero) + key;
    __builtin_assume(__isGlobal(address));
    const Logit stored = sizeof(Logit) == 4 ? Logit(logit) : Logit(ptx::pack<Dtype::bf16>(logit, 0));
    if (keys.start <= key && key < keys.end) *address = stored;
  }
  DEVICE void store(const Problem& problem, int key, float logit) const {
    problem.out_bytes == 4 ? store<float>(key, logit) : store<Bf16Bits>(key, logit);
  }
};

// The whole warp calls this.
DEVICE void fill_minus_infinity(char* row, int element_bytes, Range columns) {
  if (columns.empty()) return;
  const uint32_t word = element_bytes == 4 ? 0xff800000 : 0xff80ff80;
  char* const start = row + int64_t{columns.start} * element_bytes;
  const int bytes = (columns.end - columns.start) * element_bytes;
  const int head = lesser(int(-uintptr_t(start) % 16), bytes), tail = head + (bytes - head) / 16 * 16;
  NO_UNROLL
  for (int at = head + 16 * ptx::lane(); at < tail; at += 16 * 32)
    *reinterpret_cast<uint4*>(start + at) = {word, word, word, word};
  const bool fills_head = ptx::lane() < 16;
  const int at = (fills_head ? 0 : tail) + 2 * (ptx::lane() % 16);
  if (at < (fills_head ? head : bytes)) *reinterpret_cast<uint16_t*>(start + at) = word >> at % 4 * 8;
}

// Writes -inf outside each row's keys. Warp `warp` of the grid's `warps` does its share of all rows.
DEVICE void clean(const Problem& problem, int warp, int warps) {
  constexpr int kRunColumns = 4096;
  if (!problem.cleans) return;
  const int runs = ceil_div(problem.columns, kRunColumns), rows = problem.queries.rows;
  int row = warp % rows, run = warp / rows;
  while (run < runs) {
    const Range keys = problem.keys_of(row);
    const int skipped = problem.compresses ? keys.start : 0;
    const int first = run * kRunColumns, end = lesser(first + kRunColumns, problem.columns);
    char* const out = problem.out + row * problem.out_stride;
    fill_minus_infinity(out, problem.out_bytes, {first, lesser(keys.start - skipped, end)});
    fill_minus_infinity(out, problem.out_bytes, {greater(keys.end - skipped, first), end});
    row += warps;
    run += row / rows;
    row %= rows;
  }
}

// What an Audit needs of a warp. `await_logits` returns once the block has written all of its own.
template <class Wait>
struct AuditingWarp {
  static constexpr int kLanes = 32;

  const Problem& problem;
  Wait await_logits;

  DEVICE static int lane() { return ptx::lane(); }
  DEVICE static bool any(bool holds) { return __any_sync(ptx::kAllLanes, holds); }
  DEVICE static int largest(int value) { return __reduce_max_sync(ptx::kAllLanes, value); }

  DEVICE void fill_with_nan(int row, Range keys) const {
    await_logits();
    const OutputRow out = OutputRow::of(problem, row);
    NO_UNROLL
    for (int key = keys.start + lane(); key < keys.end; key += kLanes) out.store(problem, key, NAN);
  }
};

template <class Wait>
AuditingWarp(const Problem&, Wait) -> AuditingWarp<Wait>;

}  // namespace attngen::indexer
