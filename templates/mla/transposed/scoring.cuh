// The warpgroup that works out Sᵀ = K Qᵀ, with 16 keys for each warp.
//
// Lane t of a quad widens run t of each slab. Its pair i stands in the product where channels 8 i + 2 t and
// 8 i + 2 t + 1 would, and the queries' channels are permuted to match.
#pragma once

#include "mla/transposed/operands.cuh"

namespace attngen::mla::transposed {

template <class Config>
class ScoringWarpgroup {
 public:
  DEVICE ScoringWarpgroup(const Problem& problem, Storage<Config>& storage, int warp)
      : problem_(problem), storage_(storage), warp_(warp) {}

  DEVICE void attend(int request) {
    load_queries(request);
    NO_UNROLL
    for (bool ends = false; !ends; ++use_) {
      storage_.loaded.wait_full(use_);
      ends = ptx::uniform(storage_.note(use_).ends_segment);
      Scores scores = {};
      if (Layout::kMayBeFp4 && ptx::uniform(storage_.note(use_).is_fp4)) {
        multiply</*kIsFp4=*/true>(scores);
      } else {
        multiply</*kIsFp4=*/false>(scores);
      }
      storage_.loaded.empty(use_).arrive_as_warp();
      publish(scores);
    }
  }

 private:
  using Layout = RowLayout<Config>;
  using Scores = float[kRows / 2];
  static constexpr int kSlabs = (Config::kLatentDim + Config::kRopeDim) / kSlabChannels;

  DEVICE static uint32_t first_channel(int slab) {
    return slab * kSlabChannels + threadIdx.x % 4 * kRunChannels;
  }

  // Neighbouring quads take keys that are four apart, whose runs lie in different banks.
  DEVICE int key(int half) const {
    const int quad = ptx::lane() / 4;
    return 16 * warp_ + 8 * half + quad % 2 * 4 + quad / 2;
  }

  DEVICE StoredRow row(int half) const { return storage_.stage(use_)[key(half)]; }

  DEVICE static void sync() { ptx::named_barrier_sync(Storage<Config>::kQueriesBarrier, kWarpgroupThreads); }

  // A quad takes a head.
  DEVICE void load_queries(int request) const {
    const Query query = problem_.query(request, 8 * warp_ + ptx::lane() / 4);
    Run runs[kSlabs] = {};
    UNROLL
    for (int slab = 0; slab < kSlabs; ++slab) {
      const bool is_rope = slab * kSlabChannels == Config::kLatentDim;
      const auto* run = reinterpret_cast<const uint4*>(query.in(problem_.q[is_rope ? kRope : kLatent]) +
                                                       2 * first_channel(is_rope ? 0 : slab));
      if (query.exists()) runs[slab] = Run::of(__ldg(run), __ldg(run + 1));
    }
    sync();
    UNROLL
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const uint32_t* pairs = runs[i / 2].pairs + i % 2 * 4;
      ptx::store_matrices(ptx::shared_address(&storage_.queries[i / 2]) +
                              Slab::offset(8 * warp_ + ptx::lane() % 8, i % 2 * 4 + ptx::lane() / 8),
                          {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    ptx::fence_async_proxy();
    sync();
  }

  // This sets the kernel's pace. So a slab is read while the one before is widened, and each slice is
  // multiplied while the next is widened.
  template <bool kIsFp4>
  DEVICE void multiply(Scores& scores) const {
    constexpr int kQuantizedSlabs = Layout::kFp8Channels / kSlabChannels;
    struct Keys {
      StoredRun<Config, kIsFp4> upper, lower;
    };
    const auto read = [&](int slab) {
      return Keys{{row(0), first_channel(slab)}, {row(1), first_channel(slab)}};
    };
    const auto add = [&](const Keys& keys, int slab) {
      add_slab(scores, slab,
               [&](int half, int slice) { return (half ? keys.lower : keys.upper).pairs(slice); });
    };
    Keys even = read(0);
    ptx::pin(scores);
    NO_UNROLL
    for (int slab = 0; slab + 1 < kQuantizedSlabs; slab += 2) {
      const Keys odd = read(slab + 1);
      add(even, slab);
      even = read(lesser(slab + 2, kQuantizedSlabs - 1));
      add(odd, slab + 1);
    }
    if (kQuantizedSlabs % 2) add(even, kQuantizedSlabs - 1);
    if (kQuantizedSlabs < kSlabs) {
      const uint32_t channel = first_channel(kQuantizedSlabs);
      const Run runs[] = {Run::from_bf16(bf16_channel<Config>(row(0), channel)),
                          Run::from_bf16(bf16_channel<Config>(row(1), channel))};
      add_slab(scores, kQuantizedSlabs, [&](int half, int slice) {
        return uint2{runs[half].pairs[2 * slice], runs[half].pairs[2 * slice + 1]};
      });
    }
    warpgroup::mma_wait(scores);
  }

  // `pairs(half, slice)` gives four channels of one of the lane's two keys.
  template <class Pairs>
  DEVICE void add_slab(Scores& scores, int slab, Pairs pairs) const {
    const auto queries =
        warpgroup::Operand<Slab>(ptx::shared_address(storage_.queries)).after(slab * Slab::kBytes);
    UNROLL
    for (int slice = 0; slice < queries.kSlices; ++slice) {
      const uint2 upper = pairs(0, slice), lower = pairs(1, slice);
      const uint32_t keys[] = {upper.x, lower.x, upper.y, lower.y};
      ptx::wgmma_fence();
      ptx::wgmma<Dtype::bf16, /*kTransposesB=*/false>(scores, keys, queries[slice], /*accumulate=*/true);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();  // which frees the registers of the slab before
  }

  DEVICE void publish(const Scores& scores) const {
    storage_.scored.wait_empty(use_);
    UNROLL
    for (int half = 0; half < 2; ++half) {
      UNROLL
      for (int slot = 0; slot < kRows / 4; ++slot)
        storage_.scores[fragment::column(ptx::lane(), slot)][key(half)] =
            scores[fragment::element(half, slot)];
    }
    storage_.scored.full(use_).arrive_as_warp();
  }

  const Problem& problem_;
  Storage<Config>& storage_;
  int warp_;
  uint32_t use_ = 0;
};

}  // namespace attngen::mla::transposed
