// Copies the keys and values of a pass's jobs from their pages into rows of the workspace, and widens those
// of a quantised cache. A prefill kernel would do so anew for each tile.
#pragma once

#include "attention/agenda/params.h"
#include "attention/parts/gather.cuh"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::agenda {

// Reads the channels that make 16 bytes of a staged row.
template <Dtype kDtype, KvDtype kFormat>
struct ChunkReader {
  DEVICE static uint4 load(const char* row, const char* block_scales, int chunk) {
    if constexpr (kFormat == KvDtype::same) {
      return __ldg(reinterpret_cast<const uint4*>(row) + chunk);
    } else if constexpr (kFormat == KvDtype::nvfp4) {
      return {__ldg(reinterpret_cast<const uint32_t*>(row) + chunk),
              uint8_t(__ldg(block_scales + chunk / 2))};
    } else {
      const uint2 bytes = __ldg(reinterpret_cast<const uint2*>(row) + chunk);
      return {bytes.x, bytes.y};
    }
  }

  DEVICE static uint4 widen(uint4 loaded, const Problem& problem) {
    if constexpr (kFormat == KvDtype::same) {
      return loaded;
    } else if constexpr (kFormat == KvDtype::nvfp4) {
      return Widen<kDtype>::nibbles(loaded.x, loaded.y);
    } else {
      return Widen<kDtype>::template bytes<kFormat>(loaded.x, loaded.y, problem.cache_widening);
    }
  }
};

// Lane i passes the addresses of row i, which is null for zeros. The rows are written side by side.
template <Dtype kDtype, KvDtype kFormat>
DEVICE void copy_rows(const Problem& problem, const char* lane_row, const char* lane_scales, int rows,
                      Divisor row_chunks, uint4* staged) {
  using Reader = ChunkReader<kDtype, kFormat>;
  constexpr int kLoadsAtOnce = 8;
  const int chunks = rows * row_chunks.value;
  NO_UNROLL
  for (int first = 0; first < chunks; first += 32 * kLoadsAtOnce) {
    uint4 loaded[kLoadsAtOnce] = {};
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int chunk = first + 32 * i + ptx::lane(), row = row_chunks.quotient(chunk);
      const char* source = ptx::pointer_of_lane(lane_row, row);
      const char* scales = kFormat == KvDtype::nvfp4 ? ptx::pointer_of_lane(lane_scales, row) : nullptr;
      if (chunk < chunks && source) loaded[i] = Reader::load(source, scales, chunk - row * row_chunks.value);
    }
    UNROLL
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      if (const int chunk = first + 32 * i + ptx::lane(); chunk < chunks)
        staged[chunk] = Reader::widen(loaded[i], problem);
    }
  }
}

template <Dtype kDtype, class... Arguments>
DEVICE void widen_rows(const Problem& problem, Arguments... arguments) {
  switch (problem.kv_dtype) {
    case KvDtype::fp8:
      return copy_rows<kDtype, KvDtype::fp8>(problem, arguments...);
    case KvDtype::int8:
      return copy_rows<kDtype, KvDtype::int8>(problem, arguments...);
    default:
      return copy_rows<kDtype, KvDtype::nvfp4>(problem, arguments...);
  }
}

template <class... Arguments>
DEVICE void stage_rows(const Problem& problem, Arguments... arguments) {
  if (problem.kv_dtype == KvDtype::same) return copy_rows<Dtype::bf16, KvDtype::same>(problem, arguments...);
  problem.dtype == Dtype::bf16 ? widen_rows<Dtype::bf16>(problem, arguments...)
                               : widen_rows<Dtype::fp16>(problem, arguments...);
}

struct AnyPages {
  static constexpr Option kPaged = Option::on, kBeams = Option::runtime, kRing = Option::runtime;
};

// A warp takes the keys or the values of a batch. Neighbouring warps take neighbouring heads.
DEVICE void stage(const StageParams& params) {
  static_assert(prefill::kStagedKeys == 32);
  const Problem& problem = params.problem;
  Agenda& agenda = *params.agenda;
  ptx::follow_previous_kernel();
  const int batches = agenda.jobs ? agenda.job(agenda.jobs - 1).staged.end_batch : 0;
  const int warp = (blockIdx.x * kThreads + threadIdx.x) / 32;
  const bool takes_values = warp % 2;
  const Rows &cache = takes_values ? problem.v : problem.k, &staged = takes_values ? params.v : params.k;
  const Rows& block_scales = takes_values ? problem.v_block_scales : problem.k_block_scales;

  int cursor = 0;
  NO_UNROLL
  for (int batch = warp / 2; batch < batches; batch += gridDim.x * kThreads / 64) {
    cursor =
        job_holding(agenda, cursor, [=](const prefill::Job& job) { return batch < job.staged.end_batch; });
    prefill::Job& job = agenda.job(cursor);
    const prefill::StagedKeys keys = job.staged;
    const uint32_t index = batch - keys.first_batch;
    const int kv_head = keys.first_kv_head + index % keys.kv_heads;
    const attention::KeySpan span{keys.first_key + int(index / keys.kv_heads) * prefill::kStagedKeys,
                                  keys.first_key + keys.keys};
    // The planner found the request good, or it would have no keys.
    attention::Sequence sequence{job.request};
    sequence.kv_first = problem.kv_starts ? problem.kv_starts[job.request] : 0;
    attention::KeyPlace place = attention::locate_key<AnyPages>(problem, sequence, span, ptx::lane());
    if (place.is_bad<AnyPages>(problem)) {
      const bool is_reported = place.token < 0;  // as a bad beam
      if (!is_reported) problem.alarm.raise(Demand::page_table, job.request, place.outer);
      job.staged.has_bad_page = true;
      place.token = -1;
    }
    stage_rows(problem, place.in(cache, kv_head), place.in(block_scales, kv_head),
               lesser(span.end - span.first, prefill::kStagedKeys),
               takes_values ? params.v_chunks : params.k_chunks,
               reinterpret_cast<uint4*>(staged.at(0, keys.origin(kv_head) + span.first, 0)));
  }
}

}  // namespace attngen::agenda
