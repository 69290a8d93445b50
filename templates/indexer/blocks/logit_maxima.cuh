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
  const int size = format == topk::Format::fp32 ? 4 : 2, bytes = count * size;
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

DEVICE void find_logit_maxima(const LogitMaximaProblem& problem) {
  const topk::Scores& scores = problem.scores;
  // The last rows first, since they were written last and may still be in L2.
  const int row = scores.rows - 1 - problem.parts.quotient(blockIdx.x), size = problem.block_size.value;
  const topk::Range range = scores.range_of(row);
  const int last = range.length ? problem.block_size.quotient(range.length - 1) : -1;
  NO_UNROLL
  for (int block = problem.parts.remainder(blockIdx.x) * kThreads + threadIdx.x; block < problem.blocks;
       block += problem.parts.value * kThreads) {
    float largest = -INFINITY;
    if (block <= last) {
      const bool is_forced = block < problem.first_blocks || last - block < problem.last_blocks;
      largest = is_forced ? INFINITY
                          : largest_of(scores.at(row, range.first_column + block * size),
                                       lesser(size, range.length - block * size), scores.format);
    }
    problem.out[row * problem.out_stride + block] = largest;
  }
}

}  // namespace attngen::key_blocks
