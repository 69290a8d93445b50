// One checked call of quantize, append or gather, as its kernel receives it. Sixteen lanes take a row.
#pragma once

#include "common/chunk.h"
#include "indexer/format.h"

namespace attngen::index_cache {

constexpr int kThreads = 256;
constexpr int kRowLanes = indexer::kMaxChannels / Chunk::kChannels;

enum class Task { quantize, append, gather };

struct Problem {
  Task task;
  IndexFormat format;
  int dim;
  int rows;  // (outer, token, head) triples
  Divisor tokens, heads;

  Rows x;  // what is quantised
  Dtype dtype;
  bool is_float32;  // whatever `dtype` says

  indexer::Quantized packed;  // indexed like x
  indexer::Quantized cache;
  PageMap page_map;
  int batch;
  const int32_t *cu_seqlens, *kv_lens;  // without lengths, a sequence's rows are its first tokens
  Rows slot_mapping;
  bool has_wide_slots;

  // Of a row that is counted through all sequences.
  HOST_DEVICE Slot slot_of(int row) const {
    int sequence = tokens.quotient(row);
    int64_t token = tokens.remainder(row), count = tokens.value;
    if (slot_mapping.data) {
      const char* slot = slot_mapping.at(sequence, int(token), 0);
      const bool is_padding = cu_seqlens && (row < cu_seqlens[0] || row >= cu_seqlens[batch]);
      return is_padding ? Slot{}
                        : page_map.of_cache_slot(has_wide_slots ? *reinterpret_cast<const int64_t*>(slot)
                                                                : *reinterpret_cast<const int32_t*>(slot));
    }
    if (cu_seqlens) {
      if (batch == 0) return {};
      sequence = sequence_of(row);
      token = int64_t{row} - cu_seqlens[sequence];
      count = int64_t{cu_seqlens[sequence + 1]} - cu_seqlens[sequence];
      if (token < 0 || token >= count) return {};
    }
    return page_map.of_token(sequence, kv_lens ? kv_lens[sequence] - count + token : token);
  }

  // The last that starts at or before the row, or else the first.
  HOST_DEVICE int sequence_of(int row) const {
    int first = 0;
    for (int count = batch; count > 1; count -= count / 2)
      if (cu_seqlens[first + count / 2] <= row) first += count / 2;
    return first;
  }
};

}  // namespace attngen::index_cache
