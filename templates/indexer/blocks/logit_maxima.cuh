// The largest score in each block of a row's keys. A thread takes a few blocks.
#pragma once

#include "device/channels.cuh"
#include "indexer/blocks/problem.h"

namespace attngen::key_blocks {

DEVICE float largest_in(const Chunk& chunk, topk::Format format) {
  float largest = -INFINITY;
  UNROLL
  for (const uint32_t word : chunk.words) {
    const float2 pair = format == topk::Format::fp32   ? float2{bit_cast<float>(word), -INFINITY}
                        : format == topk::Format::bf16 ? ptx::unpack<Dtype::bf16>(word)
                                                       : ptx::unpack<Dtype::fp16>(word);
    largest = fmaxf(largest, fmaxf(pair.x, pair.y));
  }
  return largest;
}

DEVICE float largest_of(const char* scores, int count, topk::Format format) {
  const int size = topk::bytes_of(format), bytes = count * size;
  float largest = -INFINITY;
  if ((uintptr_t(scores) | bytes) % sizeof(Chunk) == 0) {
#pragma unroll 2
    for (int at = 0; at < bytes; at += sizeof(Chunk))
      largest = fmaxf(largest, largest_in(Chunk(*reinterpret_cast<const Chunk*>(scores + at)), format));
    return largest;
  }
#pragma unroll 4
  for (int at = 0; at < bytes; at += size) {
    const uint32_t word = size == 4 ? *reinterpret_cast<const uint32_t*>(scores + at)
                                    : *reinterpret_cast<const uint16_t*>(scores + at) * 0x10001u;
    largest = fmaxf(largest, largest_in({{word, word, word, word}}, format));
  }
  return largest;
}

// Those of a row's range.
struct RowScores {
  const char* start;
  int length;
  topk::Format format;
};

// Of every `step`-th block from `first` up to `end`.
DEVICE void store_maxima(const RowMaxima& maxima, int row, const RowScores& scores, int first, int end,
                         int step) {
  const int size = maxima.block_size.value, last = maxima.block_size.ceiling(scores.length) - 1;
  NO_UNROLL
  for (int block = first; block < end; block += step) {
    float largest = -INFINITY;
    if (block <= last) {
      const bool is_forced = block < maxima.first_blocks || last - block < maxima.last_blocks;
      largest = is_forced ? INFINITY
                          : largest_of(scores.start + int64_t{block * size} * topk::bytes_of(scores.format),
                                       lesser(size, scores.length - block * size), scores.format);
    }
    maxima.out[row * maxima.out_stride + block] = largest;
  }
}

DEVICE void find_logit_maxima(const LogitMaximaProblem& problem) {
  const topk::Scores& scores = problem.scores;
  // The last rows first, since they were written last and may still be in L2.
  const int row = scores.rows - 1 - problem.parts.quotient(blockIdx.x);
  const topk::Range range = scores.range_of(row);
  store_maxima(problem.maxima, row, {scores.at(row, range.first_column), range.length, scores.format},
               problem.parts.remainder(blockIdx.x) * kThreads + threadIdx.x, problem.maxima.blocks,
               problem.parts.value * kThreads);
}

}  // namespace attngen::key_blocks
