// Logits on Hopper: persistent blocks of a producer warp, three consumer warpgroups, and three warps that
// write -inf, find maxima and look for bad values. FP8 goes through the tensor cores as it is. FP4, which
// they lack, is widened to bfloat16 in registers.
#pragma once

#include <type_traits>

#include "device/products.cuh"
#include "device/ptx/tma.cuh"
#include "indexer/logits/audit.h"
#include "indexer/logits/hopper_scores.cuh"
#include "indexer/logits/maxima.cuh"

namespace attngen::indexer::hopper {

template <class Spec, int kHeadChannels = kUsualChannels>
struct Config {
  static constexpr IndexFormat kFormat = Spec::format;  // of Q and K
  static constexpr int kChannels = kHeadChannels;
  // Steps of keys in shared memory. Wide queries leave room for fewer.
  static constexpr int kKeyStages = kChannels == kUsualChannels ? Spec::key_stages : Spec::wide_stages;
};

constexpr int kFillingWarps = 3, kConsumerWarps = kPanels * kPanelThreads / 32;
constexpr int kThreads = 32 * (1 + kFillingWarps + kConsumerWarps);
constexpr int kProducerRegisters = 56, kConsumerRegisters = 152;  // of the 4 * 128 that the block starts with
constexpr int kPanelBarriers = 1, kTurnBarriers = kPanelBarriers + kPanels;  // named barriers
constexpr int kBatchSteps = 32;  // whose maxima are found together

template <class Config>
struct Storage {
  static constexpr bool kIsFp4 = Config::kFormat == IndexFormat::fp4;
  static constexpr int kKeyBytes = bytes_of(Config::kFormat, kUsualChannels);  // in each slab
  static constexpr int kSlabs = Config::kChannels / kUsualChannels, kSlabBytes = kStepKeys * kKeyBytes;
  static constexpr int kStepBytes = kSlabs * kSlabBytes;

  using Queries = std::conditional_t<kIsFp4, WideQueries, Fp8Queries<Config::kChannels>>;

  Queries queries[kPanels];
  unsigned char keys[Config::kKeyStages][kStepBytes];  // swizzled if FP8
  // Spread out, as a box starts at a multiple of 128 bytes.
  uint32_t key_scales[Config::kKeyStages][2 * kStepKeys];
  float weights[kPanels][kPanelColumns];

  //   barrier              who arrives                             who waits       for
  //   pipeline.full        the producer, and the bytes             consumers       `keys`, `key_scales`
  //   pipeline.empty       every consumer warp, for every step     the producer    room for them
  //   logits_written       every consumer warp, after its last     filling warps   their time to write NaN
  //   batches.full         the producer, seeing later releases     filling warps   a batch of logits
  //   batches.empty        every filling warp, for every batch     the producer    that barrier
  //   kPanelBarriers + i   consumer i, around loading its panel    consumer i      `queries`, `weights`
  //   kTurnBarriers + i    consumer i - 1, having issued a step    consumer i      its turn
  ptx::Pipeline<Config::kKeyStages> pipeline;
  ptx::Mbarrier logits_written;
  ptx::Pipeline<12> batches;  // so many that writing -inf first seldom holds the producer up

  DEVICE void init() {
    pipeline.init(1, kConsumerWarps);
    logits_written.init(kConsumerWarps);
    batches.init(1, kFillingWarps);
    ptx::fence_barrier_init();
  }
};

// The warp that streams keys into shared memory. A step is one TMA box, or several where pages are small.
template <class Config>
class Producer {
 public:
  DEVICE Producer(const Params& params, Storage<Config>& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void run() {
    Scheduler scheduler(problem_, blockIdx.x, gridDim.x);
    for (Segment segment; scheduler.advance(segment);) {
      prefetch_queries(segment);
      load_keys(segment);
    }
    if (!problem_.has_maxima()) return;
    storage_.logits_written.wait(0);
    while (batches_ * kBatchSteps < use_) announce_batch();
  }

 private:
  DEVICE void announce_batch() {
    storage_.batches.wait_empty(batches_);
    storage_.batches.full(batches_++).arrive_as_warp();
  }

  // The consumers are a whole pipeline behind, and wait for their queries when they get here.
  DEVICE void prefetch_queries(const Segment& segment) const {
    NO_UNROLL
    for (int row = segment.first_row; row < segment.first_row + segment.rows; ++row) {
      NO_UNROLL
      for (int head = ptx::lane(); head < problem_.heads; head += 32) {
        ptx::prefetch_to_l2(problem_.of_query<char>(problem_.q.values, row, head));
        ptx::prefetch_to_l2(problem_.of_query<char>(problem_.weights, row, head));
      }
    }
  }

  DEVICE void load_keys(const Segment& segment) {
    const int box_keys = params_.box_keys, steps = ptx::uniform(segment.steps());
    auto& pipeline = storage_.pipeline;
    Slot own;  // each lane looks up one of the next 32 boxes
    NO_UNROLL
    for (int step = 0, box = 0; step < steps; ++step, ++use_) {
      if (box % 32 == 0) {
        const int key = segment.keys.start + (box + ptx::lane()) * box_keys;
        own = key < segment.keys.end ? problem_.slot_of(segment.longest_row, key) : Slot{};
      }
      pipeline.wait_empty(use_);
      // A consumer stores a step's logits before it releases the next step.
      if (problem_.has_maxima() && use_ == (batches_ + 1) * kBatchSteps + Config::kKeyStages)
        announce_batch();
      if (ptx::elect_one())
        pipeline.full(use_).arrive_expecting(storage_.kStepBytes + kStepKeys * kScaleBytes);
      NO_UNROLL
      for (int place = 0; place < kStepKeys; place += box_keys, ++box)
        load_box({ptx::broadcast(own.page, box % 32), ptx::broadcast(own.offset, box % 32)}, place);
    }
  }

  // A slot that does not exist is out of bounds, where the copy engine reads zeros.
  DEVICE void load_box(Slot slot, int place) {
    const int stage = storage_.pipeline.stage(use_);
    const uint32_t keys = ptx::shared_address(&storage_.keys[stage][place * storage_.kKeyBytes]);
    const uint32_t scales = ptx::shared_address(&storage_.key_scales[stage][2 * place]);
    const auto eviction = problem_.is_paged() ? ptx::Eviction::first : ptx::Eviction::normal;
    if (!ptx::elect_one()) return;
    UNROLL
    for (int slab = 0; slab < storage_.kSlabs; ++slab)
      ptx::tma_load(keys + slab * storage_.kSlabBytes, params_.keys,
                    {slab * storage_.kKeyBytes, slot.offset, slot.page}, storage_.pipeline.full(use_),
                    eviction);
    ptx::tma_load(scales, params_.scales, {slot.offset, slot.page}, storage_.pipeline.full(use_), eviction);
  }

  const Params& params_;
  const Problem& problem_;
  Storage<Config>& storage_;
  uint32_t use_ = 0, batches_ = 0;
};

// A warpgroup that multiplies steps of keys by one panel, whose weights stay in its registers. While it sums
// heads, the other two have the tensor cores. Those sums take most of the issue slots, so the loop does
// little else.
template <class Config>
class Consumer {
 public:
  DEVICE Consumer(const Params& params, Storage<Config>& storage, int index)
      : problem_(params.problem),
        storage_(storage),
        index_(index),
        own_scale_(own_key() + (own_key() & -params.box_keys)) {}

  DEVICE void run() {
    if (index_ == kPanels - 1) pass_turn();
    Scheduler scheduler(problem_, blockIdx.x, gridDim.x);
    for (Segment segment; scheduler.advance(segment);) {
      // With one panel, each consumer takes every third step. Otherwise each takes a panel, if there is one.
      const int panels = ptx::uniform(ceil_div(segment.rows << problem_.head_bits, kPanelColumns));
      const int steps = ptx::uniform(segment.steps());
      const int first = panels == 1 ? lesser(index_, steps) : index_ < panels ? 0 : steps;
      if (first < steps) load_panel(segment, panels == 1 ? 0 : index_);
      skip(first);
      const Steps own{steps - first, segment.keys.start + first * kStepKeys, panels};
      if (problem_.out_bytes == 4) {
        problem_.panel_rows() == 2 ? walk<2, float>(own) : walk<4, float>(own);
      } else {
        problem_.panel_rows() == 2 ? walk<2, Bf16Bits>(own) : walk<4, Bf16Bits>(own);
      }
    }
    __syncwarp();
    if (ptx::elect_one()) storage_.logits_written.arrive();
  }

 private:
  static constexpr bool kIsFp4 = Storage<Config>::kIsFp4;

  // From this consumer's first to the end of the segment.
  struct Steps {
    int count, first_key, panels;
  };

  DEVICE void load_panel(const Segment& segment, int index) {
    const Panel<ColumnOrder::by_lane> panel(problem_, segment, index);
    const int first_column = ptx::lane() % 4 * kLaneColumns;
    const int query = index * problem_.panel_rows() + (first_column >> problem_.head_bits);
    ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    if constexpr (!kIsFp4) panel.copy(storage_.queries[index_]);
    const Weight weight = panel.weight();
    if constexpr (kIsFp4) panel.widen<Config::kFormat>(storage_.queries[index_]);
    row_ = query < segment.rows ? OutputRow::of(problem_, segment.first_row + query) : OutputRow{};
    storage_.weights[index_][threadIdx.x % kPanelThreads] = weight.value;
    ptx::wait_for_copies<0>();
    ptx::fence_async_proxy();
    if constexpr (kIsFp4) {
      ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    } else if (ptx::uniform(ptx::named_barrier_any(kPanelBarriers + index_, kPanelThreads,
                                                   weight.has_negative_scale))) {
      panel.apply_signs(storage_.queries[index_]);
      __syncwarp();
      ptx::fence_async_proxy();
      ptx::named_barrier_sync(kPanelBarriers + index_, kPanelThreads);
    }
    UNROLL
    for (int i = 0; i < kLaneColumns; ++i) weights_[i] = storage_.weights[index_][first_column + i];
  }

  // Three consumers with a panel each start their products in a fixed order, or they would all sum at once.
  DEVICE void wait_for_turn() const { ptx::named_barrier_sync(kTurnBarriers + index_, 2 * kPanelThreads); }
  DEVICE void pass_turn() const {
    ptx::named_barrier_arrive(kTurnBarriers + (index_ + 1) % kPanels, 2 * kPanelThreads);
  }

  DEVICE void release() {
    __syncwarp();
    if (ptx::elect_one()) storage_.pipeline.release(use_);
    ++use_;
  }

  // It waits even for the steps of others, or it could mistake a barrier's phase.
  DEVICE void skip(int steps) {
    NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      storage_.pipeline.wait_full(use_);
      release();
    }
  }

  template <int kPanelRows, class Logit>
  DEVICE void walk(Steps steps) {
    const int period = steps.panels == 1 ? kPanels : 1;
    NO_UNROLL
    for (int left = steps.count, key = steps.first_key + own_key(); left > 0;
         left -= period, key += period * kStepKeys) {
      step<kPanelRows, Logit>(key, steps.panels == kPanels);
      if (period > 1) skip(lesser(period, left) - 1);
    }
  }

  // A panel has kPanelRows queries.
  template <int kPanelRows, class Logit>
  DEVICE void step(int key, bool takes_turns) {
    // S = K Qᵀ, with a row for each key and a column for each query and head
    Scores scores;
    const int stage = storage_.pipeline.stage(use_);
    storage_.pipeline.wait_full(use_);
    start_product(scores, stage, takes_turns);
    if (takes_turns) pass_turn();
    const auto scale_at = [&](int place) {
      return kIsFp4 ? 1 : __uint_as_float(storage_.key_scales[stage][place]);
    };
    const float own_scale = scale_at(own_scale_), other_scale = scale_at(own_scale_ ^ 8);
    if (!kIsFp4 && __any_sync(ptx::kAllLanes, own_scale < 0)) {  // tested while the tensor cores work
      warpgroup::mma_wait(scores);
      apply_signs(scores, own_scale);
    }
    warpgroup::mma_wait(scores);
    release();
    store_logits<kPanelRows, Logit>(row_, key, sum_heads(scores, weights_), own_scale, other_scale);
  }

  DEVICE void start_product(Scores& scores, int stage, bool takes_turns) const {
    if constexpr (kIsFp4) {
      const uint32_t keys = ptx::shared_address(storage_.keys[stage]) + ptx::lane() % 4 * 16;
      Group<Config::kFormat> groups[2];
      UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = upper_key() + 8 * half;
        groups[half] = {{ptx::load_shared(keys + key * storage_.kKeyBytes)},
                        storage_.key_scales[stage][own_scale_ & ~8 | 8 * half]};
      }
      KeyFragments fragments;
      widen_keys(fragments, groups, problem_.dim);
      if (takes_turns) wait_for_turn();
      warpgroup::mma_ABt<Dtype::bf16>(scores, fragments, queries_);
    } else {
      if (takes_turns) wait_for_turn();
      warpgroup::mma_ABt<Dtype::fp8>(scores, keys_.after(stage * storage_.kStepBytes), queries_);
    }
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  const int index_;
  const int own_scale_;  // where own_key's is among a step's
  const warpgroup::Operand<typename Storage<Config>::Queries> queries_{
      ptx::shared_address(storage_.queries[index_].bytes)};
  const warpgroup::Operand<SwizzledTile<kStepKeys, Config::kChannels / 2>> keys_{
      ptx::shared_address(storage_.keys)};
  uint32_t use_ = 0;
  float weights_[kLaneColumns];
  OutputRow row_;
};

// A filling warp follows the consumers, a batch of steps at a time.
template <class Config>
DEVICE void find_maxima(const Problem& problem, Storage<Config>& storage, int warp) {
  clean_maxima(problem, warp * gridDim.x + blockIdx.x, kFillingWarps * gridDim.x);
  Scheduler scheduler(problem, blockIdx.x, gridDim.x);
  uint32_t use = 0;
  for (Segment segment; scheduler.advance(segment);) {
    NO_UNROLL
    for (int key = segment.keys.start; key < segment.keys.end;) {
      if (use % kBatchSteps == 0) {
        storage.batches.wait_full(use / kBatchSteps);
        storage.batches.empty(use / kBatchSteps).arrive_as_warp();
      }
      const int end = lesser<int>(key + (kBatchSteps - use % kBatchSteps) * kStepKeys, segment.keys.end);
      store_maxima(problem, segment, {key, end}, warp, kFillingWarps);
      use += ceil_div(end - key, kStepKeys);
      key = end;
    }
  }
}

// Each would otherwise wait for the one before. It takes a warp.
DEVICE void prefetch_arguments(const Params& params) {
  const Problem& problem = params.problem;
  ptx::prefetch_tensor_map(params.keys);
  ptx::prefetch_tensor_map(params.scales);
  if (!problem.is_paged()) return;
  ptx::prefetch_to_l2(problem.schedule + blockIdx.x);
  const int row = problem.queries.rows * ptx::lane() / 32;
  ptx::prefetch_to_l2(problem.of_query<char>(problem.queries.lengths, row, 0));
}

template <class Config>
DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage<Config>>();
  if (threadIdx.x == 0) storage.init();
  if (threadIdx.x / 32 == 1) prefetch_arguments(params);
  __syncthreads();

  const int warp = ptx::uniform(threadIdx.x / 32);
  if (warp <= kFillingWarps) {
    ptx::shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      Producer<Config>(params, storage).run();
    } else {
      clean(params.problem, (warp - 1) * gridDim.x + blockIdx.x, kFillingWarps * gridDim.x);
      if (params.problem.has_maxima()) find_maxima(params.problem, storage, warp - 1);
      const AuditingWarp auditor{params.problem, [&] { storage.logits_written.wait(0); }};
      Audit(params.problem, auditor, warp - 1, kFillingWarps).run(blockIdx.x, gridDim.x);
    }
  } else {
    ptx::grow_registers<kConsumerRegisters>();
    Consumer<Config>(params, storage, warp / 4 - 1).run();
  }
}

}  // namespace attngen::indexer::hopper
