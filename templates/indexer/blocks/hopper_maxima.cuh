// The largest q · k in each block of 32, 64 or 128 keys, on wgmma. A warpgroup copies steps of 128 keys, and
// each of three others keeps two bands of 64 queries in registers:  S = Q Kᵀ,  and then each row's maxima.
#pragma once

#include "device/fragment.h"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "indexer/blocks/tile.cuh"

namespace attngen::key_blocks::hopper {

constexpr int kStages = 4, kQuarters = 4,
              kQuarterKeys = kStepKeys / kQuarters;  // a producer warp copies a quarter
constexpr int kConsumerRows = 2 * kWarpgroupRows;
constexpr int kProducerRegisters = 32, kConsumerRegisters = 160;  // of the 4 * 128 that the block starts with
constexpr int kTurnBarriers = 1;                                  // named

using Keys = SwizzledTile<kStepKeys, kMostDim>;

struct Storage {
  Keys keys[kStages];
  alignas(4) uint8_t has_bad_page[kStages][kQuarters];
  ptx::Pipeline<kStages>
      pipeline;  // full: the producer warps and their copies. Empty: each consumer warp that has rows
};
static_assert(sizeof(Storage) <= kSharedBytes);

// The block takes every `splits`-th step from `first` on.
struct Steps {
  int first, end;
};

DEVICE void produce(const MaximaProblem& problem, const Tile& tile, Steps steps, Storage& storage, int warp) {
  const int lane = ptx::lane(), last = tile.last_position(problem);
  const auto look_up = [&](int step) {
    const int key = step * kStepKeys + warp * kQuarterKeys + lane;
    return step < steps.end && key <= last ? problem.page_map.of_token(tile.sequence, key, problem.alarm)
                                           : Slot{};
  };
  Slot slot = look_up(steps.first);
  NO_UNROLL
  for (int step = steps.first, use = 0; step < steps.end; step += problem.splits.value, ++use) {
    const char* own = slot.exists() ? problem.cache.at(slot.page, slot.offset, 0) : nullptr;
    const bool is_bad = __any_sync(ptx::kAllLanes, slot.is_bad());
    const int stage = storage.pipeline.stage(use);
    storage.pipeline.wait_empty(use);
    if (lane == 0) storage.has_bad_page[stage][warp] = is_bad;
    const uint32_t start =
        ptx::shared_address(&storage.keys[stage]) + Keys::offset(warp * kQuarterKeys + lane / 8, lane % 8);
    UNROLL
    for (int i = 0; i < kQuarterKeys / 4; ++i) {
      const char* row = ptx::pointer_of_lane(own, 4 * i + lane / 8);
      UNROLL
      for (int slab = 0; slab < Keys::kSlabs; ++slab) {
        const int channel = slab * kSlabChannels + lane % 8 * kChunkChannels;
        ptx::copy_async(Keys::advance(start, 4 * i, 8 * slab), row + 2 * channel,
                        row && channel < problem.dim);
      }
    }
    storage.pipeline.full(use).hold_for_copies();
    storage.pipeline.full(use).arrive_as_warp();
    slot = look_up(step + problem.splits.value);
  }
  ptx::drain_copies();
}

// Lane 2 b + h of a quad stores the results of the quad's row h in band b.
class Consumer {
 public:
  DEVICE Consumer(const MaximaProblem& problem, const Tile& tile, Storage& storage, int index)
      : problem_(problem),
        storage_(storage),
        index_(index),
        takes_turns_(ptx::uniform(tile.rows) > 2 * kConsumerRows) {
    const int own = row(ptx::lane() / 2 % 2, ptx::lane() % 2);
    position_ = tile.position_of(problem, own);
    out_ = own < tile.rows ? reinterpret_cast<float*>(problem.row_of(problem.out, tile.first_row + own))
                           : nullptr;
    UNROLL
    for (int i = 0; i < 4; ++i) {
      const bool exists = row(i / 2, i % 2) < tile.rows;
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(problem.row_of(problem.q, tile.first_row + row(i / 2, i % 2)));
      UNROLL
      for (int chunk = 0; chunk < kMostDim / kChunkChannels; ++chunk)
        queries_[i / 2][chunk / 2][chunk % 2 * 2 + i % 2] =
            exists && chunk * kChunkChannels < problem.dim ? __ldg(pairs + 4 * chunk + ptx::lane() % 4) : 0;
    }
  }

  template <Dtype kDtype>
  DEVICE void run(Steps steps) {
    if (index_ == kConsumers - 1) pass_turn();
    NO_UNROLL
    for (int step = steps.first, use = 0; step < steps.end; step += problem_.splits.value, ++use) {
      const int stage = storage_.pipeline.stage(use);
      storage_.pipeline.wait_full(use);
      ptx::fence_async_proxy();  // for the producer, whose copies arrive by themselves
      const uint32_t bad_quarters = ptx::load_shared_word(ptx::shared_address(storage_.has_bad_page[stage]));
      UNROLL
      for (int band = 0; band < 2; ++band) {
        Scores scores;
        if (takes_turns_) ptx::named_barrier_sync(kTurnBarriers + index_, 2 * kWarpgroupThreads);
        warpgroup::mma_ABt<kDtype>(scores, queries_[band],
                                   warpgroup::Operand<Keys>(ptx::shared_address(&storage_.keys[stage])));
        pass_turn();
        warpgroup::mma_wait(scores);
        if (band == 1) storage_.pipeline.empty(use).arrive_as_warp();
        if (__any_sync(ptx::kAllLanes, position_ < (step + 1) * kStepKeys - 1))
          mask(scores, band, step * kStepKeys);
        store_maxima(scores, band, step * kStepKeys, bad_quarters);
      }
    }
  }

 private:
  using Scores = float[kStepKeys / 2];

  DEVICE int row(int band, int half) const {
    return index_ * kConsumerRows + band * kWarpgroupRows + threadIdx.x / 32 % 4 * 16 +
           fragment::row(ptx::lane(), half);
  }

  // In a fixed order, two find their maxima while the third has the tensor cores.
  DEVICE void pass_turn() const {
    if (takes_turns_)
      ptx::named_barrier_arrive(kTurnBarriers + (index_ + 1) % kConsumers, 2 * kWarpgroupThreads);
  }

  DEVICE void mask(Scores& scores, int band, int first_key) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const int position = greater(ptx::broadcast(position_, ptx::lane() / 4 * 4 + 2 * band + half), -1);
      const int last = position - first_key - fragment::column(ptx::lane(), 0);
      UNROLL
      for (int slot = 0; slot < kStepKeys / 4; ++slot) {
        if (fragment::column(0, slot) > last) scores[fragment::element(half, slot)] = -INFINITY;
      }
    }
  }

  DEVICE void store_maxima(const Scores& scores, int band, int first_key, uint32_t bad_quarters) const {
    constexpr int kSlots = kQuarterKeys / 4;
    const bool is_odd = ptx::lane() % 2;
    float maxima[] = {-INFINITY, -INFINITY};
    bool is_bad = false;
    UNROLL
    for (int quarter = 0; quarter < kQuarters; ++quarter) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        UNROLL
        for (int slot = quarter * kSlots; slot < (quarter + 1) * kSlots; slot += 2)
          maxima[half] = fmaxf(maxima[half], fmaxf(scores[fragment::element(half, slot)],
                                                   scores[fragment::element(half, slot + 1)]));
      }
      is_bad |= bool(bad_quarters >> 8 * quarter & 1);
      if ((quarter + 1) * kQuarterKeys & (problem_.block_size.value - 1)) continue;  // its block goes on
      float maximum = maxima[0];
      maximum = fmaxf(is_odd ? maxima[1] : maximum,
                      __shfl_xor_sync(ptx::kAllLanes, is_odd ? maximum : maxima[1], 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(ptx::kAllLanes, maximum, 2));
      const int block = (first_key + quarter * kQuarterKeys) >> problem_.block_size.shift;
      if (out_ && ptx::lane() / 2 % 2 == band && block < problem_.blocks)
        out_[block] = score_of(problem_, block, position_, is_bad, maximum);
      maxima[0] = maxima[1] = -INFINITY, is_bad = false;
    }
  }

  const MaximaProblem& problem_;
  Storage& storage_;
  const int index_;
  const bool takes_turns_;
  int position_;
  float* out_;
  uint32_t queries_[2][kMostDim / kSliceChannels][4];
};

DEVICE void find_maxima(const MaximaProblem& problem) {
  auto& storage = ptx::shared_storage<Storage>();
  const int warp = ptx::uniform(threadIdx.x / 32), split = problem.splits.remainder(blockIdx.x);
  // A sequence's later tiles are longer, and start first.
  const Tile tile = find_tile(problem, problem.tiles - 1 - problem.splits.quotient(blockIdx.x), kTileRows);
  const int consumers = ptx::uniform(ceil_div(tile.rows, kConsumerRows));
  if (consumers <= 0) return;
  const Steps steps{split, ptx::uniform(ceil_div(tile.seen_keys(problem), kStepKeys))};
  if (threadIdx.x == 0) {
    storage.pipeline.init(kQuarters, 4 * consumers);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  constexpr int kBlockWarps = kThreads / kWarpLanes;
  fill_from(problem, tile, problem.block_size.quotient(steps.end * kStepKeys), split * kBlockWarps + warp,
            problem.splits.value * kBlockWarps);
  if (warp < kQuarters) {
    ptx::shrink_registers<kProducerRegisters>();
    produce(problem, tile, steps, storage, warp);
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    if (warp / 4 <= consumers && steps.first < steps.end) {
      Consumer consumer(problem, tile, storage, warp / 4 - 1);
      problem.dtype == Dtype::fp16 ? consumer.run<Dtype::fp16>(steps) : consumer.run<Dtype::bf16>(steps);
    }
  }
}

}  // namespace attngen::key_blocks::hopper
