// One of the three tensors of a checked sage_quantize call, as the kernels receive it.
#pragma once

#include <cstdint>

#include "device/alarm.h"
#include "device/arithmetic.h"
#include "device/chunk.h"
#include "device/ragged.h"
#include "device/views.h"

namespace attngen::sage_quantize {

constexpr int kThreads = 256;
constexpr int kMaxHeadDim = 256;
constexpr int kMaxTokens = 1 << 29;

struct Span {
  int begin, end;
};

// A sequence's tokens. If one of its values is bad, none is in use.
struct Usage {
  Span used;
  Demand unmet = Demand::met;
  int bad_value = 0;
};

// Which tokens along a tensor's token axis are in use, by attention's rules.
struct Sequences {
  int batch, tokens;
  const int32_t *offsets, *starts, *lengths;
  bool are_keys;

  HOST_DEVICE RaggedRows rows_of(int sequence) const {
    if (!offsets) return {0, tokens, false, 0};
    return RaggedRows::of(offsets, sequence, batch, tokens);
  }

  HOST_DEVICE Usage usage_of(int sequence) const {
    const int start = starts ? starts[sequence] : 0, given = lengths ? lengths[sequence] : 0;
    const RaggedRows rows = rows_of(sequence);
    const bool is_padding = lengths ? given <= 0 : rows.count == 0 && !rows.is_bad;
    if (rows.is_bad && !(are_keys && is_padding))
      return {{}, are_keys ? Demand::cu_seqlens_k : Demand::cu_seqlens_q, rows.bad_offset};
    if (is_padding) return {};
    if (start < 0 || start > rows.count) return {{}, Demand::kv_starts, start};
    if (given > rows.count - start) return {{}, are_keys ? Demand::kv_lens : Demand::q_lens, given};
    return {{rows.first + start, rows.first + (lengths ? start + given : rows.count)}};
  }

  HOST_DEVICE Span used_by(int sequence) const { return usage_of(sequence).used; }
};

// The usage to report of a request, if its `unmet` says so. Without queries, its keys are not in use.
HOST_DEVICE Usage verdict_on(const Sequences& queries, const Sequences& keys, int sequence) {
  const Usage of_queries = queries.usage_of(sequence), of_keys = keys.usage_of(sequence);
  if (of_queries.used.begin == of_queries.used.end) return of_queries;
  return of_keys;
}

// Floats by (sequence, head, column), with contiguous rows. Strides count elements.
struct Table {
  float* data;
  int64_t outer_stride, head_stride;

  HOST_DEVICE float* row(int outer, int head) const {
    return data + outer * outer_stride + head * head_stride;
  }
};

// With `token_scales`, each block has a scale, and `by_channel` holds means, if anything. Without them,
// `by_channel` holds the scales. Each ragged sequence has blocks of its own, from its first row on, and a
// block's scale is stored for each of its tokens.
struct Job {
  Rows x, out;
  bool is_fp16, to_int8;
  Sequences sequences;
  int heads, dim;
  int lane_bits;  // log2 of the threads that share a row, a chunk each
  int block_tokens, blocks;
  Table token_scales, by_channel;

  // `by_channel` is first worked out over this many parts of each sequence.
  int parts;
  float* partial;  // [batch, heads, parts, dim]

  // V's scales are where a bad request is reported, and they are NaN for it.
  Sequences queries;
  Alarm alarm;
};

}  // namespace attngen::sage_quantize
