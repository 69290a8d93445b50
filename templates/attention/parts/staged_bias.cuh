// One step's bias of a warp's 16 rows, copied to shared memory a step ahead. It lies in pieces of 64 bytes a
// row, whose chunks are permuted so that no access has a bank conflict.
#pragma once

#include "attention/parts/biases.cuh"
#include "device/ptx/mma.cuh"

namespace attngen::attention {

template <class Config, int kKeys>
class StagedBias {
  static constexpr int kEntryBytes = Config::kIs8Bit ? 4 : 2, kRowBytes = kKeys * kEntryBytes;
  static constexpr int kPieces = ceil_div(kRowBytes, 64), kPieceBytes = 16 * 64, kHalfBytes = 8 * 64;

 public:
  static constexpr int kBytes = kPieces * kPieceBytes;

  DEVICE static bool serves(const Problem& problem, const KeyWalk& walk) {
    return problem.bias_is_aligned && walk.begin % (16 / kEntryBytes) == 0;
  }

  DEVICE static void request(const Problem& problem, uint32_t room, RowFacts upper, RowFacts lower,
                             KeySpan span) {
    const int lane = unhoisted_lane(span.first), chunk = lane % 4;
    const uint32_t to = room + offset(lane / 4, chunk);
    const uint32_t first = uint32_t(span.first) / (16 / kEntryBytes) + chunk;
    const char* const rows[] = {aligned_bias(problem, upper, first), aligned_bias(problem, lower, first)};
    const auto copy = [&](int piece, int bytes) {
      UNROLL
      for (int half = 0; half < 2; ++half)
        ptx::copy_part_async(to + piece * kPieceBytes + half * kHalfBytes, rows[half] + 64 * piece, bytes);
    };
    __syncwarp();
    if (const int keys = span.end - span.first; keys >= kKeys) {
      UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        if (64 * (piece + 1) <= kRowBytes || 64 * piece + 16 * chunk < kRowBytes) copy(piece, 16);
      }
      // The step after it.
      UNROLL
      for (int back = 128; back <= round_up(kRowBytes, 128); back += 128) {
        UNROLL
        for (const char* row : rows) {
          if (span.first >= round_up(kRowBytes, 128) / kEntryBytes) ptx::prefetch_to_l2(row - back);
        }
      }
    } else {  // the mask takes care of what is left from before
      NO_UNROLL
      for (int piece = 0; 64 * piece < keys * kEntryBytes; ++piece)
        copy(piece, clamp(keys * kEntryBytes - 64 * piece - 16 * chunk, 0, 16));
    }
  }

  // Multiplies the scores by `to_nats` first.
  DEVICE static void add(float (&scores)[kKeys / 2], float to_nats, uint32_t room) {
    ptx::drain_copies();
    __syncwarp();
    const int lane = unhoisted_lane(room);
    const uint32_t mine =
        Config::kIs8Bit ? offset(lane / 4, lane % 4 / 2) + lane % 2 * 8 : offset(lane % 16, lane / 16);
    // Of 32 bytes in each row.
    const auto address = [&](int slice) { return room + (mine ^ slice % 2 * 32) + slice / 2 * kPieceBytes; };
    const auto add_pair = [&](int pair, float2 bias) {
      float* two = &scores[2 * pair];
      two[0] = fmaf(two[0], to_nats, bias.x), two[1] = fmaf(two[1], to_nats, bias.y);
    };
    UNROLL
    for (int slice = 0; slice < kRowBytes / 32; ++slice) {
      if constexpr (Config::kIs8Bit) {
        UNROLL
        for (int half = 0; half < 2; ++half) {
          const uint2 bits = ptx::load_shared_pair(address(slice) + half * kHalfBytes);
          add_pair(2 * slice + half, {__uint_as_float(bits.x), __uint_as_float(bits.y)});
        }
      } else {
        uint32_t pairs[4];
        ptx::load_matrices(pairs, address(slice));
        UNROLL
        for (int i = 0; i < 4; ++i) add_pair(4 * slice + i, ptx::unpack<Config::kDtype>(pairs[i]));
      }
    }
  }

 private:
  DEVICE static int unhoisted_lane(uint32_t count) { return (threadIdx.x + varying_zero(count)) % 32; }
  DEVICE static uint32_t offset(uint32_t row, uint32_t chunk) {
    return row * 64 + (chunk ^ (row & 2) ^ (row >> 2 & 1)) * 16;
  }
};

}  // namespace attngen::attention
