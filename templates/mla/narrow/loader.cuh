// Copies a segment's keys into the stages, a step ahead of their use. Eight lanes share a row of each stage.
#pragma once

#include "device/ptx/shared.cuh"
#include "device/ptx/warp.cuh"
#include "mla/key_cursor.h"
#include "mla/narrow/storage.cuh"

namespace attngen::mla::narrow {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Problem& problem, const Segment& segment)
      : problem_(problem),
        request_(segment.request),
        keys_(KeyCursor::at(problem, segment.request, segment.keys, segment.begin * kStepKeys)),
        looked_up_(keys_.look_up(problem, own_key())) {}

  // Of the step that was opened last.
  DEVICE bool is_fp4() const { return is_fp4_; }

  // Each lane finds the values or the scales of one key, and looks up its key of the step after.
  DEVICE void open_step(bool exists) {
    address_ = keys_.address(problem_, own_key(), exists ? looked_up_ : -1,
                             !Layout::kIsV3 && chunk() >= kStages ? kScales : kLatent);
    is_fp4_ = Config::kKvDtype == KvDtype::packed_v41 && problem_.pools[keys_.pool].is_fp4;
    keys_.advance(problem_, request_, kStepKeys);
    looked_up_ = keys_.look_up(problem_, own_key());
  }

  // A row without an address becomes zeros.
  DEVICE void fill(Storage& storage, int stage) const {
    constexpr int kLineBytes = 128, kMostBytes = Layout::kIsV3 ? kPackedBytes : Layout::kScalesOffset;
    const int finder = ptx::lane() - chunk() + stage, at = 16 * chunk();
    const char* values = ptx::pointer_of_lane(address_, finder);
    const char* scales = Layout::kIsV3 ? nullptr : ptx::pointer_of_lane(address_, finder + kStages);
    const uint32_t target = ptx::shared_address(storage.stages[stage][row()]);
    const bool exists = values != nullptr;
    if (chunk() == 0) storage.present[stage][row()] = exists;
    UNROLL
    for (int line = 0; line < kMostBytes; line += kLineBytes) {
      if (line + at < kMostBytes >> is_fp4_) ptx::copy_async(target + line + at, values + line + at, exists);
    }
    if constexpr (Layout::kIsV4) {
      if (chunk() < 2)
        ptx::copy_word_async(target + Layout::kScalesOffset + at / 4, scales + at / 4, exists ? 4 : 0);
    } else if constexpr (!Layout::kIsV3) {
      if (chunk() <= is_fp4_) ptx::copy_async(target + Layout::kScalesOffset + at, scales + at, exists);
    }
  }

 private:
  using Layout = RowLayout<Config>;

  DEVICE static int row() { return threadIdx.x / 8; }
  DEVICE static int chunk() { return threadIdx.x % 8; }
  DEVICE static int own_key() { return threadIdx.x % kStages * kStageKeys + row(); }

  const Problem& problem_;
  int request_;
  KeyCursor keys_;
  int looked_up_;
  const char* address_ = nullptr;
  bool is_fp4_ = false;
};

}  // namespace attngen::mla::narrow
