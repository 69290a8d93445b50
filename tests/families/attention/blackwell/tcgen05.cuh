// A software model of templates/device/ptx/tcgen05.cuh, for an H100. It stops the kernel at a use that the
// PTX manual leaves undefined. Products happen as late as they may, and a load gives NaN until it is waited
// for.
#pragma once

#include "device/ptx/model_product.cuh"
#include "device/ptx/tcgen05_descriptors.h"
#include "device/ptx/tma.cuh"

namespace attngen::ptx::tcgen05 {

using model::state;

MODEL_FUNCTION void allocate(uint32_t& slot, int columns) {
  MODEL_REQUIRE(columns >= 32 && columns <= model::kColumnCount && __popc(columns) == 1,
                "a bad number of columns");
  MODEL_REQUIRE(!state().has_relinquished, "an allocation after the permit was given up");
  if (lane() == 0) {
    int memory = blockIdx.x % model::kMemories;
    while (atomicCAS(&model::memory_is_taken[memory], 0, 1)) memory = (memory + 1) % model::kMemories;
    state().memory = memory;
    state().allocated_columns = columns;
    state().has_relinquished = true;
    slot = 0;
  }
  __syncwarp();
  for (int i = lane(); i < model::kRowCount * columns; i += 32)
    model::at(0, i / columns, i % columns) = model::kPoison;
}

DEVICE void deallocate(uint32_t address, int columns) {
  MODEL_REQUIRE(address == 0 && columns == state().allocated_columns, "freeing what was not allocated");
  __syncwarp();
  if (lane() > 0) return;
  state().allocated_columns = 0;
  __threadfence();
  atomicExch(&model::memory_is_taken[state().memory], 0);
}

DEVICE void fence_before_sync() { __threadfence_block(); }
DEVICE void fence_after_sync() { __threadfence_block(); }

DEVICE void await(Mbarrier& barrier, uint32_t phase) {
  barrier.wait(phase);
  fence_after_sync();
  volatile uint32_t& known = state().known_complete[model::warp()];
  if (lane() == 0) known = max(known, state().committed_to[barrier.address() / 8 % 1024]);
  __syncwarp();
}

namespace model {

MODEL_FUNCTION void start(const Product& product) {
  require_modelled(product);
  const uint32_t written = groups_of(product.d, Instruction(product.instruction).columns);
  const uint32_t read = product.a_is_shared ? 0 : groups_of(product.a, 8);
  MODEL_REQUIRE(!__any_sync(kAllLanes, state().open_stores[lane()] & (written | read)),
                "a product starts before the wait for a store");
  MODEL_REQUIRE(!__any_sync(kAllLanes, state().open_loads[lane()] & written),
                "a product starts before the wait for a load");
  MODEL_REQUIRE(state().queued < 16, "more products than the model can queue");
  const uint32_t number = state().started + 1, queued = state().queued;
  __syncwarp();
  if (written >> lane() & 1) state().written_by[lane()] = number;
  if (read >> lane() & 1) state().read_by[lane()] = number;
  if (lane() == 0) {
    const_cast<Product&>(state().queue[queued]) = product;
    state().queued = queued + 1;
    state().started = number;
  }
  __syncwarp();
}

template <int kSize, class CellOf, class Word>
DEVICE void store(uint32_t address, CellOf cell_of, Word word) {
  require_own_rows(address);
  const uint32_t groups = groups_of(address, 2 * kSize);
  MODEL_REQUIRE(are_settled(state().written_by, groups) && are_settled(state().read_by, groups),
                "a store before the wait for a product");
  if (lane() == 0) state().open_stores[warp()] |= groups;
  UNROLL
  for (int i = 0; i < kSize; ++i) at(address, cell_of(lane(), i).row, cell_of(lane(), i).column) = word(i);
}

}  // namespace model

template <bool kIs8Bit>
DEVICE void multiply(uint32_t d, uint64_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  model::start({a, b, d, instruction, true, kIs8Bit, accumulate});
}

template <bool kIs8Bit>
DEVICE void multiply(uint32_t d, uint32_t a, uint64_t b, uint32_t instruction, bool accumulate) {
  model::start({a, b, d, instruction, false, kIs8Bit, accumulate});
}

MODEL_FUNCTION void commit(Mbarrier& barrier) {
  NO_UNROLL
  for (uint32_t i = 0; i < state().queued; ++i)
    model::carry_out(model::Product(const_cast<model::Product&>(state().queue[i])));
  __threadfence_block();
  __syncwarp();
  if (lane() == 0) {
    state().queued = 0;
    state().committed_to[barrier.address() / 8 % 1024] = state().started;
    barrier.arrive();
  }
  __syncwarp();
}

template <int kSize>
DEVICE void load(float (&values)[kSize], uint32_t address) {
  model::require_own_rows(address);
  const uint32_t groups = model::groups_of(address, 2 * kSize);
  MODEL_REQUIRE(model::are_settled(state().written_by, groups), "a result is read before its wait");
  MODEL_REQUIRE(!state().open_loads[model::warp()], "a load was never waited for");
  if (lane() == 0) {
    state().open_loads[model::warp()] = groups;
    state().load_address[model::warp()] = address;
  }
  __syncwarp();
  UNROLL
  for (float& value : values) value = __uint_as_float(model::kPoison);
}

template <int kSize>
DEVICE void wait_for_load(float (&values)[kSize]) {
  const uint32_t address = state().load_address[model::warp()];
  UNROLL
  for (int i = 0; i < kSize; ++i) {
    const model::Cell cell = model::cell_16x256b(lane(), i);
    values[i] = __uint_as_float(model::at(address, cell.row, cell.column));
  }
  __syncwarp();
  if (lane() == 0) state().open_loads[model::warp()] = 0;
}

template <int kSize>
DEVICE void store(uint32_t address, const float (&values)[kSize]) {
  model::store<kSize>(address, model::cell_16x256b, [&](int i) { return __float_as_uint(values[i]); });
}

template <int kSize>
DEVICE void store(uint32_t address, const uint32_t (&words)[kSize]) {
  model::store<kSize>(address, model::cell_16x128b, [&](int i) { return words[i]; });
}

DEVICE void wait_for_stores() {
  __syncwarp();
  if (lane() == 0) state().open_stores[model::warp()] = 0;
}

}  // namespace attngen::ptx::tcgen05
