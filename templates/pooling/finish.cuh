// What one warp does to a pooled row in shared memory: the norm, RoPE and the write to the cache.
#pragma once

#include "indexer/cache/kernel.cuh"
#include "mla/cache/v4_row.cuh"
#include "pooling/problem.h"

namespace attngen::pooling {

DEVICE void store_chunk(char* row, int chunk, const Channels& channels, Element element) {
  if (element == Element::fp32) {
    reinterpret_cast<Channels*>(row)[chunk] = channels;
  } else {
    reinterpret_cast<Chunk*>(row)[chunk] =
        element == Element::fp16 ? channels.to_chunk<Dtype::fp16>() : channels.to_chunk<Dtype::bf16>();
  }
}

// x = x / sqrt(mean(x²) + eps) * weight
DEVICE void normalize(const Problem& problem, float* row) {
  float squares = 0;
  for (int i = ptx::lane(); i < problem.dim; i += kWarpLanes) squares = fmaf(row[i], row[i], squares);
  squares = ptx::reduce_lanes<kWarpLanes>(squares, [](float a, float b) { return a + b; });
  const float factor = rsqrtf(squares / problem.dim + problem.norm_eps);
  float weights[kMostDim / kWarpLanes];
  UNROLL
  for (int pass = 0, i = ptx::lane(); pass < kMostDim / kWarpLanes; ++pass, i += kWarpLanes)
    weights[pass] = problem.norm_weight && i < problem.dim ? problem.norm_weight[i] : 1.f;
  UNROLL
  for (int pass = 0, i = ptx::lane(); pass < kMostDim / kWarpLanes; ++pass, i += kWarpLanes) {
    if (i < problem.dim) row[i] = row[i] * factor * weights[pass];
  }
  __syncwarp();
}

// x' = x cos - y sin,   y' = y cos + x sin
DEVICE void rotate(const Rope& rope, int position, float* row) {
  __syncwarp();  // the row has been read as it was
  for (int i = ptx::lane(); i < rope.frequencies; i += kWarpLanes) {
    const float cos = *reinterpret_cast<const float*>(rope.cos.at(position, i, 0));
    const float sin = *reinterpret_cast<const float*>(rope.sin.at(position, i, 0));
    float* first = row + rope.start + (i << rope.interleaved);
    float* second = first + (rope.interleaved ? 1 : rope.frequencies);
    const float x = *first, y = *second;
    *first = x * cos - y * sin, *second = y * cos + x * sin;
  }
  __syncwarp();
}

// A quantised row is rounded to bf16 first, as the models' own kernels do.
DEVICE void write_row(const Cache& cache, Slot slot, const Channels* row, int chunks) {
  const int lane = ptx::lane();
  if (cache.format == Format::index) {
    const bool exists = lane < chunks;
    const Channels x = exists ? Channels::from<Dtype::bf16>(row[lane].to_chunk<Dtype::bf16>()) : Channels{};
    const index_cache::Codes codes = cache.index_format == IndexFormat::fp4
                                         ? index_cache::to_fp4(x, lane, exists)
                                         : index_cache::to_fp8(x, cache.power_of_two, /*fills_warp=*/true);
    if (exists)
      index_cache::Place::in(cache.index_rows, slot.page, slot.offset).store(cache.index_format, lane, codes);
    return;
  }
  for (int chunk = lane; chunk < chunks; chunk += kWarpLanes) {
    if (cache.format == Format::v4) {
      mla::V4Row(cache.v4_rows, slot).store(chunk, row[chunk], /*exists=*/true);
    } else {
      store_chunk(cache.rows.at(slot.page, slot.offset, 0), chunk, row[chunk],
                  cache.format == Format::fp16 ? Element::fp16 : Element::bf16);
    }
  }
}

// `out` is null, or the row of the group's last token.
DEVICE void finish(const Problem& problem, int group, Slot slot, Channels* row, char* out) {
  const int chunks = problem.dim / Channels::kCount;
  float* const channels = reinterpret_cast<float*>(row);
  if (problem.norm_eps) normalize(problem, channels);
  for (int chunk = ptx::lane(); out && chunk < chunks; chunk += kWarpLanes)
    store_chunk(out, chunk, row[chunk], problem.element);
  if (!slot.exists()) return;
  rotate(problem.rope, group * problem.ratio.value, channels);
  write_row(problem.cache, slot, row, chunks);
}

}  // namespace attngen::pooling
