// Reads a crew's entries of a group, for one thread's channels on each of its block's sides.
#pragma once

#include "pooling/mean.cuh"

namespace attngen::pooling {

// A thread's part of any group. Channels go from `channel` to the row's end, in steps of `channel_step`.
struct Share {
  int begin, end;  // entries
  int crew, channel, channel_step;
};

class Entries {
 public:
  DEVICE Entries(const Problem& problem, const Sequence& sequence, int group)
      : problem_(problem), sequence_(sequence), start_(problem.first_position(group)) {}

  // `deliver(channel, mean)` gets each side's result.
  template <class Deliver>
  DEVICE void pool(const Share& share, Deliver deliver) const {
    if (problem_.has_plain_pieces && start_ + share.begin >= greater(sequence_.begin, 0) &&
        share.begin < share.end) {
      return problem_.element == Element::fp16 ? pool_pieces<Dtype::fp16>(share, deliver)
                                               : pool_pieces<Dtype::bf16>(share, deliver);
    }
    NO_UNROLL
    for (int channel = share.channel; channel < problem_.dim; channel += share.channel_step) {
      QuadMean mean;
      NO_UNROLL
      for (int entry = share.begin; entry < share.end; entry += kBatchEntries)
        take_any_batch(mean, entry, share.end, channel);
      deliver(channel, mean);
    }
  }

 private:
  struct StoredBatch {
    uint2 values[kBatchEntries], gates[kBatchEntries];
    float4 bias[kBatchEntries];

    template <Dtype kDtype>
    DEVICE void add_to(QuadMean& mean) const {
      float4 wide_values[kBatchEntries], wide_gates[kBatchEntries];
      UNROLL
      for (int i = 0; i < kBatchEntries; ++i) {
        wide_values[i] = widen<kDtype>(values[i]);
        wide_gates[i] = plus(widen<kDtype>(gates[i]), bias[i]);
      }
      mean.take(wide_values, wide_gates);
    }
  };

  DEVICE bool is_second_half(int entry) const { return entry >= problem_.ratio.value; }
  DEVICE int place_of(int entry) const { return entry - is_second_half(entry) * problem_.ratio.value; }
  DEVICE int channel_of(int entry, int channel) const {
    return channel + is_second_half(entry) * problem_.dim;
  }
  DEVICE const char* new_row(const Rows& tensor, int entry) const {
    return problem_.row_of(tensor, sequence_.first_row + (start_ + entry - sequence_.begin));
  }

  // Nearly all of a prompt goes this way. Each batch's registers are refilled as soon as it is taken.
  template <Dtype kDtype, class Deliver>
  DEVICE void pool_pieces(const Share& share, Deliver deliver) const {
    constexpr int kBatches = kPieceEntries / kBatchEntries;
    const char *values = new_row(problem_.values, share.begin), *gates = new_row(problem_.gates, share.begin);
    const auto read = [&](StoredBatch& batch, int entry, int first_channel) {
      const uint32_t channel = channel_of(entry, first_channel), token = entry - share.begin;
      read_rows(batch.gates, gates + 2 * channel, problem_.gates, token);
      read_rows(batch.values, values + 2 * channel, problem_.values, token);
      read_rows(batch.bias, problem_.gate_bias.data + 4 * channel, problem_.gate_bias, place_of(entry));
    };
    StoredBatch batches[kBatches];
    UNROLL
    for (int i = 0; i < kBatches; ++i) read(batches[i], share.begin + i * kBatchEntries, share.channel);
    QuadMean mean;
    NO_UNROLL
    for (int entry = share.begin, channel = share.channel; channel < problem_.dim;) {
      const bool ends_side = entry + kPieceEntries == share.end;
      entry = ends_side ? share.begin : entry + kPieceEntries;
      channel += ends_side * share.channel_step;
      UNROLL
      for (int i = 0; i < kBatches; ++i) {
        batches[i].template add_to<kDtype>(mean);
        if (channel < problem_.dim) read(batches[i], entry + i * kBatchEntries, channel);
      }
      if (!ends_side) continue;
      deliver(channel - share.channel_step, mean);
      mean = {};
    }
  }

  // Every group reads the same bias, and so that stays in the caches.
  template <class Quad>
  DEVICE static void read_rows(Quad (&quads)[kBatchEntries], const char* column, const Rows& tensor,
                               uint32_t first) {
    UNROLL
    for (int i = 0; i < kBatchEntries; ++i) {
      const auto* quad =
          reinterpret_cast<const Quad*>(column + uint64_t{first + i} * uint32_t(tensor.token_stride));
      quads[i] = sizeof(Quad) == sizeof(float4) ? __ldg(quad) : __ldcs(quad);
    }
  }

  // Each entry may be new, kept in the state, or absent.
  DEVICE void take_any_batch(QuadMean& mean, int first, int end, int first_channel) const {
    uint4 stored_values[kBatchEntries] = {}, stored_gates[kBatchEntries] = {};
    float4 values[kBatchEntries], gates[kBatchEntries] = {};
    const auto exists = [&](int entry) { return entry < end && start_ + entry >= 0; };
    const auto is_new = [&](int entry) { return start_ + entry >= sequence_.begin; };
    const auto element_of = [&](int entry) { return is_new(entry) ? problem_.element : Element::fp32; };
    UNROLL
    for (int i = 0; i < kBatchEntries; ++i) {
      const int entry = first + i, channel = channel_of(entry, first_channel);
      if (!exists(entry)) continue;
      const char *value_row, *gate_row;
      if (is_new(entry)) {
        value_row = new_row(problem_.values, entry), gate_row = new_row(problem_.gates, entry);
        gates[i] = read_bias(problem_, place_of(entry), channel);
      } else {
        const Slot slot = problem_.state_slot(sequence_.index, start_ + entry);
        value_row = problem_.state.at(slot.page, slot.offset, 0);
        gate_row = value_row + problem_.width * sizeof(float);
      }
      stored_values[i] = read_quad(value_row, channel, element_of(entry));
      if (problem_.gates.data) stored_gates[i] = read_quad(gate_row, channel, element_of(entry));
    }
    UNROLL
    for (int i = 0; i < kBatchEntries; ++i) {
      values[i] = widen(stored_values[i], element_of(first + i));
      gates[i] = exists(first + i) ? plus(widen(stored_gates[i], element_of(first + i)), gates[i])
                                   : float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    }
    mean.take(values, gates);
  }

  const Problem& problem_;
  const Sequence& sequence_;
  int start_;
};

}  // namespace attngen::pooling
