// Adds the caller's biases to the scores of 16 rows. A bias may be as large as a float can be, so it is the
// scores that change their unit: each function multiplies them by `to_nats` first.
#pragma once

#include "attention/parts/band.cuh"
#include "device/ptx/numbers.cuh"
#include "device/ptx/shared.cuh"

namespace attngen::attention {

// What ALiBi and the biases ask of a row in every step.
struct RowFacts {
  int position, head;
  float slope;          // in the unit of the scores
  uint32_t bias_chunk;  // where its row of an aligned bias starts, in units of 16 bytes
};

// From a chunk of that row on, which keeps the address from being hoisted into two more registers.
DEVICE const char* aligned_bias(const Problem& problem, const RowFacts& row, uint32_t chunk) {
  return problem.bias.data + uint64_t{16} * (row.bias_chunk + chunk);
}

// Most steps lie wholly beyond the reach of a distance bias, where it adds one value to all of a row.
struct FarBias {
  bool holds;  // all lanes agree
  float of[2];
};

template <class Config, int kKeys>
class Biases {
 public:
  static constexpr int kSlots = kKeys / 4;
  using Scores = float[2 * kSlots];

  DEVICE Biases(const Band<Config, kKeys>& band, KeySpan span, RowFacts upper, RowFacts lower)
      : band_(band), problem_(band.problem), span_(span), rows_{upper, lower} {}

  // Of `bias`, or of `query_distance_bias`.
  DEVICE void add_rows(Scores& scores, float to_nats) const {
    if (has_whole_pairs()) return add_pairs(scores, to_nats);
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
      if (problem_.query_bias.data) {
        is_fp32() ? add<float, -1>(scores, half, entries) : add<uint16_t, -1>(scores, half, entries);
      } else {
        is_fp32() ? add<float, 1>(scores, half, entries) : add<uint16_t, 1>(scores, half, entries);
      }
    }
  }

  DEVICE FarBias find_far_bias() const {
    FarBias far = {true};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const TableRow row = table_row(half);
      far.holds &= (row.first + fragment::column(0, kSlots - 1) <= 0) | (row.first >= row.last);
      far.of[half] = row.at(0);
    }
    far.holds = __all_sync(ptx::kAllLanes, far.holds);
    return far;
  }

  // Of `distance_bias`.
  DEVICE void add_table(Scores& scores, float to_nats, FarBias far) const {
    if (far.holds) {
      UNROLL
      for (int i = 0; i < 2 * kSlots; ++i) scores[i] = fmaf(scores[i], to_nats, far.of[i / 2 % 2]);
      return;
    }
    // The assembler would start more loads than it has registers for. So each batch seems to need the last
    // but one.
    constexpr int kBatch = 8;
    int earlier[2] = {};
    UNROLL
    for (int half = 0; half < 2; ++half) {
      TableRow row = table_row(half);
      UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        if (slot % kBatch == 0) row.first |= earlier[0] & unhoisted(), earlier[0] = earlier[1];
        float& score = scores[fragment::element(half, slot)];
        score = fmaf(score, to_nats, row.at(slot));
        earlier[1] |= __float_as_int(score);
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

  DEVICE int unhoisted() const { return varying_zero(span_.first); }

  // A head's row of the distance bias.
  struct TableRow {
    const float* entries;
    int first;  // the column of the lane's first slot, which may lie outside
    int last;

    DEVICE float at(int slot) const {
      return __ldg(entries + uint32_t(greater(lesser(first + fragment::column(0, slot), last), 0)));
    }
  };
  DEVICE TableRow table_row(int half) const {
    const DistanceBias& table = problem_.distance_bias;
    return {ptx::opaque(table.data + (rows_[half].head + unhoisted()) * table.head_stride),
            ptx::opaque(band_.key_of(span_, 0) + table.reach - rows_[half].position), 2 * table.reach};
  }

  DEVICE bool is_fp32() const { return Config::kIs8Bit || problem_.bias_is_fp32; }
  DEVICE int64_t bytes_of(int entries) const { return int64_t{entries} * (is_fp32() ? 4 : 2); }

  DEVICE static float widened(float entry) { return entry; }
  DEVICE static float widened(uint16_t entry) { return ptx::unpack<Config::kDtype>(entry).x; }

  DEVICE const char* aligned_row(int half) const { return aligned_bias(problem_, rows_[half], unhoisted()); }
  DEVICE const char* any_row(int half) const {
    const Query query = band_.query(half);
    return problem_.bias.row<char>(band_.tile.sequence.index, query.head, query.token);
  }

  DEVICE Entries by_key(int half) const {
    const char* row = !Config::kStagesBias && problem_.bias_is_aligned ? aligned_row(half) : any_row(half);
    if (problem_.bias.columns == 1) {
      return {nullptr, 0,
              is_fp32() ? widened(*reinterpret_cast<const float*>(row))
                        : widened(*reinterpret_cast<const uint16_t*>(row))};
    }
    prefetch_next_step(row);
    return {row + bytes_of(band_.key_of(span_, 0)), band_.below(span_, span_.end)};
  }

  DEVICE Entries by_distance(int half) const {
    const Query query = band_.query(half);
    const int position = band_.tile.sequence.prefix() + query.token;
    return {band_.tile.address(problem_.query_bias, query) + bytes_of(position - band_.key_of(span_, 0)),
            band_.between(span_, position + 1 - problem_.query_bias_extent, position + 1)};
  }

  // Prefill's next step is the one before; a quad's four lanes spread over its share of this row.
  DEVICE void prefetch_next_step(const char* row) const {
    if (kKeys > 16 && span_.first >= kKeys)
      ptx::prefetch_to_l2(row + bytes_of(span_.first - kKeys + ptx::lane() % 4 * (kKeys / 4)));
  }

  DEVICE bool has_whole_pairs() const {
    return !Config::kIs8Bit && !Config::kStagesBias && problem_.bias_is_aligned && span_.first % 2 == 0 &&
           span_.first + kKeys <= span_.end;
  }
  DEVICE void add_pairs(Scores& scores, float to_nats) const {
    UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t* first =
          reinterpret_cast<const uint32_t*>(aligned_row(half)) + band_.key_of(span_, 0) / 2;
      UNROLL
      for (int slot = 0; slot < kSlots; slot += 2) {
        const float2 pair = ptx::unpack<Config::kDtype>(__ldg(first + fragment::column(0, slot) / 2));
        float* two = &scores[fragment::element(half, slot)];
        two[0] = fmaf(two[0], to_nats, pair.x), two[1] = fmaf(two[1], to_nats, pair.y);
      }
    }
    UNROLL
    for (int half = 0; half < 2; ++half) prefetch_next_step(aligned_row(half));
  }

  // Within a batch only the loads are conditional, as there are too few predicates to keep one for each load
  // in flight. A large one takes registers, which only the kernels with the widest 16-bit steps have.
  template <class Entry, int kDirection>
  DEVICE static void add(Scores& scores, int half, const Entries& entries) {
    constexpr int kBatch = kKeys != 128 || Config::kIs8Bit ? 4 : Config::kDimV > 64 ? 16 : 32;
    UNROLL
    for (int first = 0; first < kSlots; first += kBatch) {
      if (!(entries.slots >> first & ~0u >> (32 - kBatch))) continue;
      UNROLL
      for (int slot = first; slot < first + kBatch; ++slot) {
        const Entry* entry =
            reinterpret_cast<const Entry*>(entries.first) + kDirection * fragment::column(0, slot);
        scores[fragment::element(half, slot)] += widened(entries.slots >> slot & 1 ? __ldg(entry) : Entry{0});
      }
    }
  }

  const Band<Config, kKeys>& band_;
  const Problem& problem_;
  KeySpan span_;
  RowFacts rows_[2];
};

}  // namespace attngen::attention
