// One checked call of quantize, append or gather, as its kernel receives it. Half a warp takes a row, and a
// whole one a wide row.
#pragma once

#include "device/chunk.h"
#include "device/ragged.h"
#include "indexer/format.h"

namespace attngen::index_cache {

constexpr int kThreads = 256;
constexpr int kRowLanes = indexer::kUsualChannels / Chunk::kChannels;

enum class Task { quantize, append, gather };

struct Problem {
  Task task;
  IndexFormat format;
  int dim;
  int rows;  // (outer, token, head) triples
  Divisor tokens, heads;

  Rows x;  // what is quantised
  Dtype dtype;
  bool power_of_two;  // of FP8's scales
  bool is_float32;    // whatever `dtype` says

  indexer::Quantized packed;  // indexed like x
  indexer::Quantized cache;
  PageMap page_map;
  int batch;
  const int32_t *cu_seqlens, *kv_lens;  // without lengths, a sequence's rows are its first tokens
  Rows slot_mapping;
  bool has_wide_slots;
  bool tokens_are_requests;  // for reports: nothing says which sequence a token belongs to
  Alarm alarm;

  HOST_DEVICE bool is_wide() const { return dim == indexer::kWideChannels; }
  HOST_DEVICE int lane_bits() const { return is_wide() ? 5 : 4; }  // log2 of a row's lanes

  // Counted through all sequences.
  HOST_DEVICE RaggedRows rows_of(int sequence) const {
    return RaggedRows::of_either(cu_seqlens, sequence, batch, rows, tokens.value);
  }

  // If any sequence holds the row, it is this one. Reports what is bad, but for its offsets.
  HOST_DEVICE Slot slot_of(int row, int sequence) const {
    const RaggedRows own = rows_of(sequence);
    const int index = row - own.first, length = kv_lens ? kv_lens[sequence] : own.count;
    if (index < 0 || index >= own.count) return {};
    if (own.is_bad) return {Slot::kBadPage};
    if (slot_mapping.data) {
      const char* slot = slot_mapping.at(tokens.quotient(row), tokens.remainder(row), 0);
      return page_map.of_cache_slot(
          has_wide_slots ? *reinterpret_cast<const int64_t*>(slot) : *reinterpret_cast<const int32_t*>(slot),
          tokens_are_requests ? row : sequence, alarm);
    }
    const Demand demand = kv_lens ? Demand::kv_lens : Demand::index_gathered_keys;
    if (!page_map.has_room(sequence, 0, length, alarm, demand, length)) return {Slot::kBadPage};
    return page_map.of_token(sequence, int64_t{length} - own.count + index, alarm);
  }
};

}  // namespace attngen::index_cache
