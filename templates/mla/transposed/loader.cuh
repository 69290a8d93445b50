// A warp that copies half of each step's keys into the stages. Each lane finds one key and copies its scales,
// and eight lanes share its values.
#pragma once

#include "mla/bad_values.cuh"
#include "mla/key_cursor.h"
#include "mla/transposed/storage.cuh"

namespace attngen::mla::transposed {

template <class Config>
class Loader {
 public:
  DEVICE Loader(const Params& params, Storage<Config>& storage, int warp)
      : params_(params), problem_(params.problem), storage_(storage), warp_(warp) {}

  DEVICE void attend(int request) {
    const Segment segment = storage_.work.segment(problem_, params_.schedule, request);
    const RequiredKeys required = problem_.required_keys(segment.keys);
    KeyCursor keys = KeyCursor::at(problem_, request, segment.keys, segment.begin * kStepKeys);
    int looked_up = keys.look_up(problem_, own_key());
    prefetch(request, keys, segment.end - segment.begin);
    bool is_bad = starts_bad<Config>(problem_, segment.keys);
    NO_UNROLL
    for (int step = segment.begin; step < segment.end; ++step, ++use_) {
      const char* values = keys.address(problem_, own_key(), looked_up, kLatent);
      const char* scales = Layout::kIsV3 ? nullptr : keys.address(problem_, own_key(), looked_up, kScales);
      const bool is_fp4 = Layout::kMayBeFp4 && problem_.pools[keys.pool].is_fp4;
      keys.advance(problem_, request, kStepKeys);
      looked_up = keys.look_up(problem_, own_key());

      const uint32_t present = __ballot_sync(ptx::kAllLanes, values != nullptr);
      is_bad |= lacks_keys(present, required.from(step * kStepKeys) - 32 * warp_);
      fill({present, segment.slot, is_fp4, step + 1 == segment.end, is_bad}, values, scales);
    }
  }

 private:
  using Layout = RowLayout<Config>;
  static constexpr int kLineBytes = 128, kRowLanes = kLineBytes / 16, kPassRows = 32 / kRowLanes;
  static constexpr int kPassesAtOnce = 4;

  DEVICE int own_key() const { return 32 * warp_ + ptx::lane(); }

  // The entries of the next steps' keys, and the queries.
  DEVICE void prefetch(int request, KeyCursor keys, int steps) const {
    if (ptx::lane() < steps) {
      keys.advance(problem_, request, ptx::lane() * kStepKeys);
      if (keys.has(32 * warp_)) ptx::prefetch_to_l2(keys.entry(problem_, 32 * warp_));
    }
    const Query query = problem_.query(request, ptx::lane());
    if (!query.exists()) return;
    UNROLL
    for (int at = 0; at < 2 * Config::kLatentDim; at += kLoadingWarps * kLineBytes)
      ptx::prefetch_to_l2(query.in(problem_.q[kLatent]) + at + warp_ * kLineBytes);
    if (Config::kRopeDim) ptx::prefetch_to_l2(query.in(problem_.q[kRope]));
  }

  // A row without an address becomes zeros.
  DEVICE void fill(const Note& note, const char* values, const char* scales) const {
    constexpr int kValueBytes = Layout::kIsV3 ? kPackedBytes : Layout::kScalesOffset;
    const int own_row = ptx::lane() / kRowLanes, at = ptx::lane() % kRowLanes * 16;
    storage_.loaded.wait_empty(use_);
    if (ptx::lane() == 0) storage_.notes[storage_.loaded.stage(use_)][warp_] = note;
    const uint32_t start = ptx::shared_address(storage_.stage(use_)[32 * warp_]);
    NO_UNROLL
    for (int first = 0; first < 32; first += kPassesAtOnce * kPassRows) {
      const char* rows[kPassesAtOnce];  // a shuffle would wait for the copies before it, so these come first
      UNROLL
      for (int pass = 0; pass < kPassesAtOnce; ++pass)
        rows[pass] = ptx::pointer_of_lane(values, first + own_row + pass * kPassRows);
      UNROLL
      for (int pass = 0; pass < kPassesAtOnce; ++pass) {
        const uint32_t target = start + (first + own_row + pass * kPassRows) * Layout::kBytes;
        UNROLL
        for (int line = 0; line < kValueBytes; line += kLineBytes) {
          if (line + at < kValueBytes >> note.is_fp4)
            ptx::copy_async(target + line + at, rows[pass] + line + at, rows[pass] != nullptr);
        }
      }
    }
    copy_scales(start + ptx::lane() * Layout::kBytes + Layout::kScalesOffset, scales, note.is_fp4);
    storage_.loaded.full(use_).hold_for_copies();
    storage_.loaded.full(use_).arrive_as_warp();
  }

  DEVICE static void copy_scales(uint32_t target, const char* scales, bool is_fp4) {
    if constexpr (Layout::kIsV4) {
      UNROLL
      for (int at = 0; at < 8; at += 4) ptx::copy_word_async(target + at, scales + at, scales ? 4 : 0);
    } else if constexpr (Layout::kMayBeFp4) {
      ptx::copy_async(target, scales, scales != nullptr);
      if (is_fp4) ptx::copy_async(target + 16, scales + 16, scales != nullptr);
    }
  }

  const Params& params_;
  const Problem& problem_;
  Storage<Config>& storage_;
  int warp_;
  uint32_t use_ = 0;
};

}  // namespace attngen::mla::transposed
