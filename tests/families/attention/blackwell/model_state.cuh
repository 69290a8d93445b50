// What the model knows of a block: its tensor memory, and which uses of it are known to be complete.
#pragma once

#undef NDEBUG
#include <cassert>

#include "device/ptx/model_layouts.h"
#include "device/ptx/warp.cuh"

// One copy of each large function keeps the build quick.
#define MODEL_FUNCTION __device__ __noinline__ inline
#define MODEL_REQUIRE(condition, message) \
  if (!(condition) && lane() == 0) assert(!"tensor memory model: " message)

namespace attngen::ptx::tcgen05::model {

constexpr int kRowCount = 128, kColumnCount = 512, kWarps = 32;
constexpr int kGroupColumns = 32,
              kGroups = kColumnCount / kGroupColumns;  // hazards are tracked by groups of columns
constexpr int kMemories = 160;                         // more than an H100 has blocks of this size at once
constexpr uint32_t kPoison = 0x7fffffff;

__device__ uint32_t memories[kMemories][kRowCount][kColumnCount];
__device__ int memory_is_taken[kMemories];

struct Product {
  uint64_t a, b;
  uint32_t d, instruction;
  bool a_is_shared, is_8_bit, accumulate;
};

// Products are numbered from 1 as they are started.
struct State {
  int memory, allocated_columns;
  bool has_relinquished;
  Product queue[16];  // started, and carried out only when they are committed
  uint32_t queued, started;
  uint32_t written_by[kGroups], read_by[kGroups];  // the last product to do so
  uint32_t committed_to[1024];                     // by a barrier's address
  uint32_t known_complete[kWarps];
  uint32_t open_stores[kWarps], open_loads[kWarps];  // a bit for each group
  uint32_t load_address[kWarps];
};

DEVICE volatile State& state() {
  __shared__ State shared;
  return shared;
}

DEVICE int warp() { return threadIdx.x / 32; }

DEVICE volatile uint32_t& at(uint32_t address, int row, int column) {
  return memories[state().memory][bits(address, 16, 16) + row][bits(address, 0, 16) + column];
}

MODEL_FUNCTION uint32_t groups_of(uint32_t address, int columns) {
  const int first = bits(address, 0, 16), end = first + columns;
  MODEL_REQUIRE(end <= state().allocated_columns, "columns that are not allocated");
  return (2u << (end - 1) / kGroupColumns) - (1u << first / kGroupColumns);
}

// Whether this warp has waited for the products that last used these groups.
DEVICE bool are_settled(const volatile uint32_t* used_by, uint32_t groups) {
  const bool mine = lane() < kGroups && groups >> lane() & 1;
  return __all_sync(kAllLanes, !mine || used_by[lane()] <= state().known_complete[warp()]);
}

MODEL_FUNCTION void require_own_rows(uint32_t address) {
  const int first = bits(address, 16, 16);
  MODEL_REQUIRE(__all_sync(kAllLanes, address == __shfl_sync(kAllLanes, address, 0)),
                "threads of a warp name different addresses");
  MODEL_REQUIRE(first / 32 == warp() % 4 && first % 16 == 0, "a warp reaches for a wrong row");
}

// Every thread makes one before the kernel's own code runs.
struct BlockLifetime {
  DEVICE BlockLifetime() {
    for (int i = threadIdx.x; i < sizeof(State) / 4; i += blockDim.x)
      reinterpret_cast<volatile uint32_t*>(&state())[i] = 0;
    __syncthreads();
  }
  DEVICE ~BlockLifetime() {
    __syncthreads();
    if (warp() > 0) return;
    MODEL_REQUIRE(state().allocated_columns == 0, "the block leaks its allocation");
    MODEL_REQUIRE(state().queued == 0, "a product was never committed");
  }
};

}  // namespace attngen::ptx::tcgen05::model
