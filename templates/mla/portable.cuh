// Latent attention on mma.sync. Four warps share a band of 16 rows. Each keeps a quarter of the queries'
// channels and a quarter of the output's, and they add up their shares of the scores in shared memory.
#pragma once

#include "device/ptx/barriers.cuh"
#include "device/ptx/mma.cuh"
#include "mla/gather.cuh"
#include "mla/key_cursor.h"
#include "mla/rows.cuh"
#include "mla/schedule.cuh"
#include "mla/skipped_rows.cuh"

namespace attngen::mla::portable {

constexpr int kKeys = 32, kBandWarps = 4, kWarps = 8;

template <class Config>
struct Storage {
  using Stage = SwizzledTile<kKeys, Config::kLatentDim + Config::kRopeDim>;

  Stage stages[Config::kKeyStages];
  float4 score_shares[kWarps][kKeys / 8][32];
  uint8_t present[Config::kKeyStages][kWarps];  // a bit for each of the keys that a warp loaded
  Share share;                                  // for which there are no registers
};

// Streams one segment's keys through the stages. A `turn` counts tiles of kKeys keys from the request's
// first.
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

  // The whole block calls this for each turn in order. It gives up the turn before.
  DEVICE const auto& take(int turn, uint32_t& present) {
    auto& stage = storage_.stages[turn % Config::kKeyStages];
    ptx::wait_for_copies<kAhead - 1>();
    if constexpr (Config::kKvDtype != KvDtype::same) gather_.widen(stage);
    __syncthreads();
    const uint32_t bits = storage_.present[turn % Config::kKeyStages][ptx::lane() / kWarpKeys];
    present = __ballot_sync(ptx::kAllLanes, bits >> ptx::lane() % kWarpKeys & 1);
    start_next();
    return stage;
  }

  DEVICE int required_keys() const { return params_.problem.required_keys({keys_.count, 0}); }

 private:
  static constexpr int kAhead = Config::kKeyStages - 1, kWarpKeys = kKeys / kWarps;
  using WarpGather = Gather<Config, typename Storage<Config>::Stage, kWarpKeys>;

  DEVICE void look_ahead() { looked_up_ = keys_.look_up(params_.problem, gather_.row()); }

  DEVICE void start_next() {
    if (next_ < end_) {
      const int stage = next_++ % Config::kKeyStages;
      const char* address = keys_.address(params_.problem, gather_.row(), looked_up_, gather_.part());
      storage_.present[stage][threadIdx.x / 32] = WarpGather::present(address);
      keys_.advance(params_.problem, request_, kKeys);
      look_ahead();
      gather_.template start<Config::kKvDtype>(storage_.stages[stage], gather_.sources(address));
    }
    ptx::commit_copies();
  }

  const Params& params_;
  Storage<Config>& storage_;
  WarpGather gather_{threadIdx.x / 32, threadIdx.x % 32};
  int request_;
  KeyCursor keys_;
  int next_, end_, looked_up_;
};

// One warp's part of a band.
template <class Config>
class Quarter {
 public:
  static constexpr int kKeyChannels = (Config::kLatentDim + Config::kRopeDim) / kBandWarps;
  static constexpr int kValueChannels = Config::kLatentDim / kBandWarps;
  using Stage = typename Storage<Config>::Stage;

  DEVICE static int index() { return threadIdx.x / 32 % kBandWarps; }

  DEVICE void load_query(const Problem& problem, const Query& query, int half) {
    const char *latent = query.in(problem.q[kLatent]), *rope = query.in(problem.q[kRope]);
    UNROLL
    for (int chunk = 0; chunk < kKeyChannels / 8; ++chunk) {
      const int channel = index() * kKeyChannels + fragment::column(ptx::lane(), 2 * chunk);
      const int past = channel - Config::kLatentDim;
      const auto* pair = reinterpret_cast<const uint32_t*>(past < 0 ? latent + 2 * channel : rope + 2 * past);
      queries_[chunk / 2][chunk % 2 * 2 + half] = query.exists() ? __ldg(pair) : 0;
    }
  }

  DEVICE void multiply_keys(const Stage& keys, float4 (&share)[kKeys / 8][32]) const {
    const int lane = ptx::lane();
    float scores[kKeys / 2] = {};
    UNROLL
    for (int i = 0; i < kKeyChannels / 16; ++i) {
      const int chunk = index() * kKeyChannels / 8 + 2 * i + lane / 8 % 2;
      const uint32_t start = ptx::shared_address(&keys) + Stage::offset(lane / 16 * 8 + lane % 8, chunk);
      UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t k[4];
        ptx::load_matrices(k, start + key * kSlabRowBytes);
        multiply(scores + key / 2, queries_[i], k);
      }
    }
    UNROLL
    for (int i = 0; i < kKeys / 8; ++i) {
      share[i][lane] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    }
  }

  DEVICE void multiply_values(const Stage& values, const float (&weights)[kKeys / 2]) {
    uint32_t operands[kKeys / 16][4];
    pack_weights<Config::kDtype>(operands, weights);
    UNROLL
    for (int i = 0; i < kValueChannels / 16; ++i) {
      const int chunk = index() * kValueChannels / 8 + 2 * i + ptx::lane() / 16;
      const uint32_t start = ptx::shared_address(&values) + Stage::offset(ptx::lane() % 16, chunk);
      UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, start + key * kSlabRowBytes);
        multiply(output + 8 * i, operands[key / 16], v);
      }
    }
  }

  float output[kValueChannels / 2] = {};

 private:
  DEVICE static void multiply(float* sixteen_columns, const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma<Config::kDtype>(sixteen_columns, a, b[0], b[1]);
    ptx::mma<Config::kDtype>(sixteen_columns + 4, a, b[2], b[3]);
  }

  uint32_t queries_[kKeyChannels / 16][4];
};

// Each warp of a band adds in the same order, so all get the same bits.
DEVICE void add_shares(float (&scores)[kKeys / 2], const float4 (*shares)[kKeys / 8][32]) {
  UNROLL
  for (int i = 0; i < kKeys / 8; ++i) {
    UNROLL
    for (int warp = 0; warp < kBandWarps; ++warp) {
      const float4 share = shares[warp][i][ptx::lane()];
      const float parts[] = {share.x, share.y, share.z, share.w};
      UNROLL
      for (int j = 0; j < 4; ++j) scores[4 * i + j] = warp ? scores[4 * i + j] + parts[j] : parts[j];
    }
  }
}

template <class Config>
DEVICE void attend(const Params& params, Storage<Config>& storage, const Share& share, int request) {
  const Problem& problem = params.problem;
  const Segment segment = share.segment(problem, params.schedule, request);
  const int begin = segment.begin * (kStepKeys / kKeys);
  const int end = lesser(segment.end * (kStepKeys / kKeys), ceil_div(segment.keys.end(), kKeys));
  KeyStream<Config> stream(params, storage, request, segment.keys, begin, end);

  const int warp = threadIdx.x / 32, band = warp / kBandWarps, first_row = share.first_row + 16 * band;
  const bool has_queries = problem.query(request, first_row).exists();
  const float to_log2 = scores_to_log2<Config>(problem);
  bool is_bad = starts_bad<Config>(problem, segment.keys);
  Quarter<Config> quarter;
  OnlineSoftmax<Config::kDtype> softmax;
  int horizons[2];
  UNROLL
  for (int half = 0; half < 2; ++half) {
    const Query query = problem.query(request, first_row + fragment::row(ptx::lane(), half));
    quarter.load_query(problem, query, half);
    horizons[half] = problem.horizon(query, segment.keys);
  }

  NO_UNROLL
  for (int turn = begin; turn < end; ++turn) {
    uint32_t present;
    const auto& keys = stream.take(turn, present);
    if (!has_queries) continue;
    is_bad |= lacks_keys(present, stream.required_keys() - turn * kKeys);
    quarter.multiply_keys(keys, storage.score_shares[warp]);
    ptx::named_barrier_sync(1 + band, 32 * kBandWarps);
    float scores[kKeys / 2];
    add_shares(scores, storage.score_shares + band * kBandWarps);
    UNROLL
    for (int half = 0; half < 2; ++half)
      hide_keys(scores, ptx::lane(), half, present, horizons[half] - turn * kKeys);
    if (softmax.update(scores, to_log2)) softmax.rescale(quarter.output);
    quarter.multiply_values(keys, scores);
  }

  const bool leads = quarter.index() == 0 && ptx::lane() % 4 == 0;
  const float2 factors =
      end_rows<Config>(params, request, segment.slot, first_row, ptx::lane(), softmax, is_bad, leads);
  constexpr int kChannels = Quarter<Config>::kValueChannels;
  store_rows<Config>(params, request, segment.slot, first_row, ptx::lane(), quarter.output, factors,
                     quarter.index() * kChannels, kChannels);
}

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) <= Config::kSharedBytes);
  static_assert(Config::kKeys == kKeys && Config::kThreads == 32 * kWarps);
  static_assert(Config::kRows == 16 * kWarps / kBandWarps);
  auto& storage = ptx::shared_storage<Storage<Config>>();
  const Share found = find_share(params, Config::kRows);
  if (threadIdx.x == 0) storage.share = found;
  __syncthreads();
  const Share& share = storage.share;
  fill_skipped_rows<Config>(params, kWarps);
  NO_UNROLL
  for (int request = share.seek(params.problem, share.first_request); request < share.end_request;
       request = share.seek(params.problem, request + share.request_step)) {
    attend(params, storage, share, request);
  }
}

}  // namespace attngen::mla::portable
