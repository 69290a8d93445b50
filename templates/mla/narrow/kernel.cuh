// Sparse attention of up to 16 heads over a packed cache, in small blocks that hide one another's waits. Each
// warp has a quarter of the channels, and widens them once, into registers, for both products. The warps add
// up their scores, and all work out the same softmax.
#pragma once

#include "mla/epilogue.cuh"
#include "mla/narrow/band.cuh"
#include "mla/narrow/loader.cuh"
#include "mla/schedule.cuh"

namespace attngen::mla::narrow {

// The whole block calls this. It is the stage's barrier.
DEVICE void sum_over_warps(float (&scores)[kStageKeys / 2], Storage& storage, int stage) {
  auto& parts = storage.scores[stage % 2];
  UNROLL
  for (int i = 0; i < kStageKeys / 2; i += 4)
    parts[threadIdx.x / 32][i / 4][ptx::lane()] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
  ptx::wait_for_copies<kStages - 2>();
  __syncthreads();
  UNROLL
  for (int i = 0; i < kStageKeys / 2; i += 4) {
    float4 sum = parts[0][i / 4][ptx::lane()];
    UNROLL
    for (int warp = 1; warp < kWarps; ++warp) {
      const float4 part = parts[warp][i / 4][ptx::lane()];
      sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
  }
}

template <class Config>
DEVICE void attend(const Params& params, const Segment& segment) {
  const Problem& problem = params.problem;
  auto& storage = ptx::shared_storage<Storage>();
  Loader<Config> loader(problem, segment);
  Band<Config> band(problem, segment.request);
  loader.open_step(/*exists=*/true);
  NO_UNROLL
  for (int stage = 0; stage < kStages; ++stage) {
    loader.fill(storage, stage);
    ptx::commit_copies();
  }
  const RequiredKeys required = problem.required_keys(segment.keys);
  bool is_bad = starts_bad<Config>(problem, segment.keys);
  OnlineSoftmax<Config::kDtype> softmax;
  ptx::wait_for_copies<kStages - 1>();
  __syncthreads();

  const int end = ptx::uniform(segment.end);
  NO_UNROLL
  for (int step = ptx::uniform(segment.begin); step < end; ++step) {
    const bool is_fp4 = loader.is_fp4();
    loader.open_step(/*exists=*/step + 1 < end);
    NO_UNROLL
    for (int stage = 0; stage < kStages; ++stage) {
      // S = Q Kᵀ
      float scores[kStageKeys / 2] = {};
      const uint32_t present = __ballot_sync(
          ptx::kAllLanes, ptx::lane() >= kStageKeys || storage.present[stage][ptx::lane() % kStageKeys]);
      band.score(scores, storage.stages[stage], is_fp4);
      sum_over_warps(scores, storage, stage);
      loader.fill(storage, stage);
      ptx::commit_copies();

      // S = tanh(S scale / softcap), and -inf for the keys that are absent
      cap_scores<Config>(problem, scores);
      if (present != ~0u) {
        is_bad |= lacks_keys(present, required.from(step * kStepKeys) - stage * kStageKeys);
        UNROLL
        for (int half = 0; half < 2; ++half)
          mask_keys<kStageKeys>(scores, ptx::lane(), half, present, kStageKeys);
      }
      // P = 2^(to_log2 * S - max),   O = 2^(old max - new max) O + P V
      if (softmax.update(scores, problem.to_log2)) band.rescale(softmax);
      band.add(scores);
    }
  }
  ptx::wait_for_copies<0>();  // of zeros, which the next segment's rows must not meet
  const bool writes_softmax = threadIdx.x < 32 && threadIdx.x % 4 == 0;
  band.store(params, segment,
             end_rows<Config>(params, segment.request, segment.slot, /*first_row=*/0, ptx::lane(), softmax,
                              is_bad, writes_softmax));
}

template <class Config>
DEVICE void run(const Params& params) {
  const BlockWork work = find_work(params, kRows);
  NO_UNROLL
  for (int request = ptx::uniform(work.first_unit); request < ptx::uniform(work.end_unit);
       request += ptx::uniform(work.unit_step))
    attend<Config>(params, work.segment(params.problem, params.schedule, request));
}

}  // namespace attngen::mla::narrow
