// Latent attention on mma.sync. Four warps share a band of 16 rows. Each keeps a quarter of the queries'
// channels and a quarter of the output's, and they add up their partial scores in shared memory.
#pragma once

#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "mla/epilogue.cuh"
#include "mla/gather.cuh"
#include "mla/key_cursor.h"
#include "mla/schedule.cuh"
#include "mla/skipped_rows.cuh"

namespace attngen::mla::portable {

constexpr int kRows = 32, kKeys = 32;  // of a tile, and of a step: half of the schedule's
constexpr int kBandWarps = 4, kWarps = kRows / 16 * kBandWarps, kThreads = 32 * kWarps;

using Scores = float[kKeys / 2];
using PartialScores = float4[kKeys / 8][32];  // one warp's, by lane

template <class Config>
struct Storage {
  using Stage = SwizzledTile<kKeys, Config::kLatentDim + Config::kRopeDim>;

  Stage stages[Config::kKeyStages];
  // Named barrier 1 + band lies between a band's writes and reads; the next step's __syncthreads frees them.
  PartialScores partial_scores[kWarps];
  uint8_t present[Config::kKeyStages][kWarps];  // a bit for each of the keys that a warp loaded
  BlockWork work;                               // for which there are no registers
};

// Streams one segment's keys through the stages. Steps count from the request's first key.
template <class Config>
class KeyStream {
 public:
  DEVICE KeyStream(const Params& params, Storage<Config>& storage, int request, KeyCounts keys, int begin,
                   int end)
      : params_(params),
        storage_(storage),
        request_(request),
        keys_(KeyCursor::at(params.problem, request, keys, begin * kKeys)),
        next_(begin),
        end_(end) {
    look_ahead();
    __syncthreads();  // the segment before is done with the stages
    NO_UNROLL
    for (int i = 0; i < kAhead; ++i) start_next();
  }

  // The whole block calls this for each step in order. It frees the stage of the step before.
  DEVICE const auto& take(int step, uint32_t& present) {
    auto& stage = storage_.stages[step % Config::kKeyStages];
    ptx::wait_for_copies<kAhead - 1>();
    if constexpr (Config::kKvDtype != KvDtype::same)
      gather_.widen(stage, fp4_stages_ >> step % Config::kKeyStages & 1);
    __syncthreads();
    const uint32_t bits = storage_.present[step % Config::kKeyStages][ptx::lane() / kWarpKeys];
    present = __ballot_sync(ptx::kAllLanes, bits >> ptx::lane() % kWarpKeys & 1);
    start_next();
    return stage;
  }

 private:
  static constexpr int kAhead = Config::kKeyStages - 1, kWarpKeys = kKeys / kWarps;
  using WarpGather = Gather<Config, typename Storage<Config>::Stage, kWarpKeys>;

  DEVICE void look_ahead() { looked_up_ = keys_.look_up(params_.problem, gather_.row()); }

  DEVICE void start_next() {
    if (next_ < end_) {
      const int stage = next_++ % Config::kKeyStages;
      const char* address = keys_.address(params_.problem, gather_.row(), looked_up_, gather_.part());
      storage_.present[stage][threadIdx.x / 32] = WarpGather::present(address);
      const bool is_fp4 = Config::kKvDtype == KvDtype::packed_v41 && params_.problem.pools[keys_.pool].is_fp4;
      fp4_stages_ = (fp4_stages_ & ~(1 << stage)) | is_fp4 << stage;
      keys_.advance(params_.problem, request_, kKeys);
      look_ahead();
      gather_.template start<Config::kKvDtype>(storage_.stages[stage], gather_.sources(address), is_fp4);
    }
    ptx::commit_copies();
  }

  const Params& params_;
  Storage<Config>& storage_;
  WarpGather gather_{threadIdx.x / 32, threadIdx.x % 32};
  int request_;
  KeyCursor keys_;
  int next_, end_, looked_up_;
  uint32_t fp4_stages_ = 0;  // a bit for each
};

// What a warp keeps in registers: a quarter of the channels of its band's O and Q.
template <class Config>
struct Quarter {
  using Channels = warp::ChannelRange<typename Storage<Config>::Stage, kBandWarps>;
  static constexpr int kKeyChannels = (Config::kLatentDim + Config::kRopeDim) / kBandWarps;
  static constexpr int kValueChannels = Config::kLatentDim / kBandWarps;

  float output[kValueChannels / 2] = {};
  uint32_t queries[kKeyChannels / kSliceChannels][4];

  DEVICE static int index() { return Channels::index(); }

  DEVICE void load_query(const Problem& problem, const Query& query, int half) {
    const char *latent = query.in(problem.q[kLatent]), *rope = query.in(problem.q[kRope]);
    UNROLL
    for (int chunk = 0; chunk < kKeyChannels / 8; ++chunk) {
      const int channel = index() * kKeyChannels + fragment::column(ptx::lane(), 2 * chunk);
      const int past = channel - Config::kLatentDim;
      const auto* pair = reinterpret_cast<const uint32_t*>(past < 0 ? latent + 2 * channel : rope + 2 * past);
      queries[chunk / 2][chunk % 2 * 2 + half] = query.exists() ? __ldg(pair) : 0;
    }
  }

  DEVICE void multiply_values(const Scores& weights, Channels values) {
    uint32_t operands[kKeys / kSliceChannels][4];
    pack_weights<Config::kDtype>(operands, weights);
    warp::mma_AB<Config::kDtype>(output, operands, values);
  }
};

DEVICE void store_partial(const Scores& scores, PartialScores& partial) {
  UNROLL
  for (int i = 0; i < kKeys / 8; ++i)
    partial[i][ptx::lane()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
}

// Each warp of a band adds in the same order, so all get the same bits.
DEVICE void sum_partials(Scores& scores, const PartialScores* partials) {
  UNROLL
  for (int i = 0; i < kKeys / 8; ++i) {
    UNROLL
    for (int warp = 0; warp < kBandWarps; ++warp) {
      const float4 partial = partials[warp][i][ptx::lane()];
      const float terms[] = {partial.x, partial.y, partial.z, partial.w};
      UNROLL
      for (int j = 0; j < 4; ++j) scores[4 * i + j] = warp ? scores[4 * i + j] + terms[j] : terms[j];
    }
  }
}

template <class Config>
DEVICE void attend(const Params& params, Storage<Config>& storage, const BlockWork& work, int unit) {
  const Problem& problem = params.problem;
  const Segment segment = work.segment(problem, params.schedule, unit);
  const int begin = segment.begin * (kStepKeys / kKeys);
  const int end = lesser(segment.end * (kStepKeys / kKeys), ceil_div(segment.keys.end(), kKeys));
  KeyStream<Config> stream(params, storage, segment.request, segment.keys, begin, end);

  const int warp = threadIdx.x / 32, band = warp / kBandWarps, first_row = work.first_row + 16 * band;
  const bool has_queries = problem.is_pack(unit) || problem.query(unit, first_row).exists();
  const float to_log2 = scores_to_log2<Config>(problem);
  const RequiredKeys required = problem.required_keys(segment.keys);
  bool is_bad = starts_bad<Config>(problem, segment.keys);
  Quarter<Config> quarter;
  OnlineSoftmax<Config::kDtype> softmax;
  int visible_keys[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const Query query = problem.unit_query(unit, first_row + fragment::row(ptx::lane(), half));
    quarter.load_query(problem, query, half);
    visible_keys[half] = problem.visible_keys(query, segment.keys);
  }

  NO_UNROLL
  for (int step = begin; step < end; ++step) {
    uint32_t present;
    const typename Quarter<Config>::Channels keys{stream.take(step, present)};
    if (!has_queries) continue;
    is_bad |= lacks_keys(present, required.from(step * kKeys));

    // S = Q Kᵀ, over the warp's channels and then summed over the band's four warps
    PartialScores& own = storage.partial_scores[warp];
    Scores scores = {};
    warp::mma_ABt<Config::kDtype>(scores, quarter.queries, keys);
    store_partial(scores, own);
    ptx::named_barrier_sync(1 + band, 32 * kBandWarps);
    sum_partials(scores, storage.partial_scores + band * kBandWarps);

    // S = tanh(S scale / softcap), and -inf for the keys that a row does not see
    cap_scores<Config>(problem, scores);
    UNROLL
    for (int half = 0; half < 2; ++half)
      mask_keys(scores, ptx::lane(), half, present, visible_keys[half] - step * kKeys);

    // P = 2^(to_log2 * S - max),  O *= 2^(old max - new max)
    if (softmax.update(scores, to_log2)) softmax.rescale(quarter.output);

    // O += P V, where V is the latent channels of K
    quarter.multiply_values(scores, keys);
  }

  const bool writes_softmax = quarter.index() == 0 && ptx::lane() % 4 == 0;
  const float2 factors =
      end_rows<Config>(params, unit, segment.slot, first_row, ptx::lane(), softmax, is_bad, writes_softmax);
  constexpr int kChannels = Quarter<Config>::kValueChannels;
  store_rows<Config>(params, unit, segment.slot, first_row, ptx::lane(), quarter.output, factors,
                     quarter.index() * kChannels, kChannels);
}

template <class Config>
DEVICE void run(const Params& params) {
  auto& storage = ptx::shared_storage<Storage<Config>>();
  const BlockWork found = find_work(params, kRows);
  if (threadIdx.x == 0) storage.work = found;
  __syncthreads();
  const BlockWork& work = storage.work;
  fill_skipped_rows<Config>(params, kWarps);
  NO_UNROLL
  for (int unit = work.seek(params.problem, work.first_unit); unit < work.end_unit;
       unit = work.seek(params.problem, unit + work.unit_step)) {
    attend(params, storage, work, unit);
  }
}

}  // namespace attngen::mla::portable
