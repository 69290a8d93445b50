// Adds the caller's biases to the scores of 16 rows. A bias may be as large as a float can be, so it is the
// scores that change their unit: each function multiplies them by `to_nats` first.
#pragma once

#include "attention/parts/band.cuh"
#include "device/ptx/mma.cuh"
#include "device/ptx/numbers.cuh"
#include "device/ptx/shared.cuh"
#include "device/swizzled_tile.h"

namespace attngen::attention {

template <class Config, int kKeys>
class Biases {
 public:
  static constexpr int kSlots = kKeys / 4;
  using Scores = float[2 * kSlots];

  DEVICE Biases(const Band<Config, kKeys>& band, KeySpan span)
      : band_(band), problem_(band.problem), span_(span) {}

  // Of `bias`, or of `query_distance_bias`.
  DEVICE void add_rows(Scores& scores, float to_nats) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Entries entries = span_.end <= span_.first   ? Entries{}
                              : problem_.query_bias.data ? by_distance(half)
                                                         : by_key(half);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        float& score = scores[fragment::element(half, slot)];
        score = fmaf(score, to_nats, entries.of_all);
      }
      if (!entries.slots) continue;
      if (has_whole_pairs()) {
        add_pairs(scores, half, entries);
      } else if (problem_.query_bias.data) {
        is_fp32() ? add<float, -1>(scores, half, entries) : add<uint16_t, -1>(scores, half, entries);
      } else {
        is_fp32() ? add<float, 1>(scores, half, entries) : add<uint16_t, 1>(scores, half, entries);
      }
    }
  }

  // Of the step's 16-bit bias, which the warp has asked to be copied to a SwizzledTile at `address`.
  DEVICE static void add_staged(Scores& scores, float to_nats, uint32_t address) {
    using Staged = SwizzledTile<16, kKeys>;
    ptx::drain_copies();
    __syncwarp();
    const uint32_t lane = ptx::lane() + varying_zero(address),
                   first = address + Staged::offset(lane % 16, lane / 16);
    UNROLL
    for (int i = 0; i < 2 * kSlots; i += 8) {
      uint32_t pairs[4];
      ptx::load_matrices(pairs, Staged::advance(first, 0, i / 4));
      UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const float2 bias = ptx::unpack<Config::kDtype>(pairs[pair]);
        float* two = &scores[i + 2 * pair];
        two[0] = fmaf(two[0], to_nats, bias.x), two[1] = fmaf(two[1], to_nats, bias.y);
      }
    }
  }

  // Of `distance_bias`.
  DEVICE void add_table(Scores& scores, float to_nats) const {
    const DistanceBias& table = problem_.distance_bias;
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const Query query = band_.query(half);
      const int position = band_.tile.sequence.prefix() + query.token,
                reach = lesser(table.reach, kUnbounded);
      const float* middle = table.data + query.head * table.head_stride + table.reach;
      const float* entries = middle + (band_.key_of(span_, 0) - position);
      const Bits before = band_.below(span_, position - reach + 1);
      const Bits within = band_.below(span_, position + reach) & ~before;
      const float first = __ldg(middle - reach), last = __ldg(middle + reach);
      const auto add = [&](auto bias_of) {
        UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          float& score = scores[fragment::element(half, slot)];
          score = fmaf(score, to_nats, bias_of(slot));
        }
      };
      // Most steps lie wholly on one side of the table.
      if (__all_sync(ptx::kAllLanes, !within && (!before || before >> (kSlots - 1)))) {
        add([nearest = before ? first : last](int) { return nearest; });
      } else {
        add([&](int slot) {
          float bias = before >> slot & 1 ? first : last;
          if (within >> slot & 1) bias = __ldg(entries + fragment::column(0, slot));
          return bias;
        });
      }
    }
  }

 private:
  using Bits = fragment::SlotBits<kKeys>;

  // A row's bias in this lane's slots.
  struct Entries {
    const char* first;
    Bits slots;    // that have an entry of their own
    float of_all;  // from a bias with a single column
  };

  DEVICE bool is_fp32() const { return Config::kIs8Bit || problem_.bias_is_fp32; }
  DEVICE int64_t bytes_of(int entries) const { return int64_t{entries} * (is_fp32() ? 4 : 2); }

  DEVICE static float widened(float entry) { return entry; }
  DEVICE static float widened(uint16_t entry) { return ptx::unpack<Config::kDtype>(entry).x; }

  DEVICE Entries by_key(int half) const {
    const Query query = band_.query(half);
    const char* row = problem_.bias.row<char>(band_.tile.sequence.index, query.head, query.token);
    if (!row) return {};
    if (problem_.bias.columns == 1) {
      return {nullptr, 0,
              is_fp32() ? widened(*reinterpret_cast<const float*>(row))
                        : widened(*reinterpret_cast<const uint16_t*>(row))};
    }
    // Prefill's next step is the one before; a quad's four lanes spread over its share of this row.
    if (span_.first >= kKeys)
      ptx::prefetch_to_l2(row + bytes_of(span_.first - kKeys + ptx::lane() % 4 * (kKeys / 4)));
    return {row + bytes_of(band_.key_of(span_, 0)), band_.below(span_, span_.end)};
  }

  DEVICE Entries by_distance(int half) const {
    const Query query = band_.query(half);
    const int position = band_.tile.sequence.prefix() + query.token;
    return {band_.tile.address(problem_.query_bias, query) + bytes_of(position - band_.key_of(span_, 0)),
            band_.between(span_, position + 1 - problem_.query_bias_extent, position + 1)};
  }

  DEVICE bool has_whole_pairs() const {
    return !Config::kIs8Bit && problem_.bias_is_aligned && span_.first % 2 == 0 &&
           span_.first + kKeys <= span_.end;
  }
  DEVICE static void add_pairs(Scores& scores, int half, const Entries& entries) {
    UNROLL
    for (int slot = 0; slot < kSlots; slot += 2) {
      const float2 pair = ptx::unpack<Config::kDtype>(
          __ldg(reinterpret_cast<const uint32_t*>(entries.first) + fragment::column(0, slot) / 2));
      scores[fragment::element(half, slot)] += pair.x, scores[fragment::element(half, slot + 1)] += pair.y;
    }
  }

  // Within a batch only the loads are conditional, as there are too few predicates to keep one for each load
  // in flight. That takes registers, which only the kernels with the widest 16-bit steps have.
  template <class Entry, int kDirection>
  DEVICE static void add(Scores& scores, int half, const Entries& entries) {
    constexpr int kBatch = kKeys != 128 || Config::kIs8Bit ? 1 : Config::kDimV > 64 ? 16 : 32;
    UNROLL
    for (int first = 0; first < kSlots; first += kBatch) {
      if (!(entries.slots >> first & ~0u >> (32 - kBatch))) continue;
      UNROLL
      for (int slot = first; slot < first + kBatch; ++slot) {
        const Entry* entry =
            reinterpret_cast<const Entry*>(entries.first) + kDirection * fragment::column(0, slot);
        const bool exists = kBatch == 1 || entries.slots >> slot & 1;
        scores[fragment::element(half, slot)] += widened(exists ? __ldg(entry) : Entry{0});
      }
    }
  }

  const Band<Config, kKeys>& band_;
  const Problem& problem_;
  KeySpan span_;
};

}  // namespace attngen::attention
