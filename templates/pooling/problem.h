// One checked call of compress_kv, as its kernels receive it.
//
// A block pools one group. Its entries are the group's tokens, after those of the group before if they
// overlap. The threads lie along the channels, four each, and several such crews share the entries of a long
// group. The channels may be cut into sides, which a block takes in turn or the two of a cluster share.
#pragma once

#include "device/ragged.h"
#include "indexer/format.h"
#include "mla/cache/v4_rows.h"

namespace attngen::pooling {

constexpr int kMostDim = 512, kMostThreads = 512, kKeepingThreads = 128;
constexpr int kQuadChannels = 4;
constexpr int kBatchEntries = 4, kPieceEntries = 8;  // that share a maximum, and that a thread loads at once
constexpr int kMostLongSides = 2;                    // of a group that has several crews
constexpr int kMeanBytes = 12;                       // of shared memory, for each of its channels and crews

enum class Element { fp16, bf16, fp32 };
enum class Format { fp16, bf16, v4, index };

struct Cache {
  Format format;
  Rows rows;
  mla::V4Rows v4_rows;
  indexer::Quantized index_rows;
  IndexFormat index_format;
  bool power_of_two;
  PageMap page_map;
};

struct Rope {
  Rows cos, sin;  // by position and frequency
  int length, frequencies, start;
  bool interleaved;
};

// A sequence's new tokens have the positions from `begin` to `end`. Those below 0 are padding.
struct Sequence {
  int index, first_row;
  int begin, end;  // equal if it is bad
};

struct Problem {
  Element element;  // of values, gates and out
  Rows values, gates, gate_bias, out;
  int width, dim;
  Divisor ratio;
  bool overlap;
  int side_channels;
  Divisor crew;  // its threads
  int crews, crew_entries;
  bool has_plain_pieces;  // all are whole and in 16 bits, with gates and bias; strides fit an int
  int cluster_bits;       // log2 of the blocks that share a group

  int batch, rows;  // rows: tokens in all
  Divisor tokens;   // along the token axis: of one sequence, or of all if ragged
  const int32_t *cu_seqlens, *kv_lens;

  Rows state;
  PageMap state_map;
  int rewind;
  Divisor keepers;  // blocks of a second launch for each sequence, which fill its state; 0 if there is none

  float norm_eps;
  const float* norm_weight;
  Rope rope;
  Cache cache;
  Alarm alarm;

  HOST_DEVICE int entries() const { return ratio.value << overlap; }
  HOST_DEVICE int first_position(int group) const { return (group - overlap) * ratio.value; }
  HOST_DEVICE char* row_of(const Rows& tensor, int row) const {
    return tensor.at(tokens.quotient(row), tokens.remainder(row), 0);
  }

  // Its page may be bad.
  HOST_DEVICE Slot state_slot(int sequence, int position) const {
    const int slot = state_map.ring.cycle.remainder(position);
    return {state_map.table.at(sequence, state_map.page_size.quotient(slot)),
            state_map.page_size.remainder(slot)};
  }

  HOST_DEVICE RaggedRows rows_of(int sequence) const {
    return RaggedRows::of_either(cu_seqlens, sequence, batch, rows, tokens.value);
  }

  // What a sequence with new tokens fails, if anything.
  HOST_DEVICE Demand fault_of(const RaggedRows& own, int kv_len) const {
    if (own.is_bad) return Demand::cu_seqlens_q;
    const int groups = own.count ? ratio.quotient(greater(kv_len, 0)) : 0;
    if (groups > cache.page_map.capacity) return Demand::kv_lens;
    return rope.frequencies && (groups - 1) * ratio.value >= rope.length ? Demand::kv_lens_in_rope
                                                                         : Demand::met;
  }

  HOST_DEVICE Sequence sequence(int index) const {
    const RaggedRows own = rows_of(index);
    const int end = greater(kv_lens[index], 0);
    return {index, own.first, fault_of(own, end) == Demand::met ? end - own.count : end, end};
  }
};

}  // namespace attngen::pooling
