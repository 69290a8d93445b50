// Brings a chunk's gates into a stage. A loader starts its reads before the stage is free, and then `fill`
// is called. Copies that `fill` starts must have landed before the stage is used.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

// Whether the piece has the token that lies kAhead after this one of the span.
DEVICE bool reaches_ahead(const Span& span, int token) {
  return kAhead + token < span.count + span.tokens_left;
}

// A thread of the last two warps has a token. Those past the chunk's end change nothing.
template <class Config>
class HeadGateLoader {
 public:
  DEVICE explicit HeadGateLoader(const Problem& problem) : problem_(problem) {}

  // For one chunk after another, or for any one that is called the first.
  DEVICE void fetch(const Span span, bool is_first, Seat seat) {
    const Gates& gates = problem_.gates;
    const int token = int(seat.thread) - kChunkTokens;
    if (token < 0) return;
    const auto fetch_from = [&](const Reals& tensor) {
      const char* const own = tensor.address(span.request, span.row + token, span.head);
      if (reaches_ahead(span, token)) ptx::prefetch_to_l2(own + kAhead * tensor.strides[1]);
      return Fetched(tensor.dtype, own, token < span.count);
    };
    gate_ = fetch_from(gates.gate);
    if (Config::kSubtracts) beta_ = fetch_from(gates.beta);
    if (is_first) head_ = HeadGates::of(gates, load(gates.rate, span.head), load(gates.bias, span.head));
  }

  // It writes nothing before `await_stage` has returned.
  template <class Await>
  DEVICE void fill(const Stage<Config>& stage, const Span& span, Await await_stage) const {
    const int token = int(stage.thread) - kChunkTokens;
    if (token < 0) return;
    const bool exists = token < span.count;
    TokenGates gates = activated(problem_.gates, head_, gate_.value(), beta_.value());
    if (!exists) gates = {};
    const float sum = ptx::inclusive_sum(gates.log_decay);
    await_stage();
    HeadGateFactors& factors = stage.factors;
    factors.beta[token] = gates.beta;
    factors.of_key[token] = Config::kSubtracts ? 1 : gates.beta, factors.of_query[token] = problem_.scale;
    if (token < kWarpLanes) factors.log_decays[token] = sum;
    __syncwarp();
    ptx::named_barrier_sync(kGateBarrier, kChunkTokens);
    if (token >= kWarpLanes) factors.log_decays[token] = factors.log_decays[kWarpLanes - 1] + sum;
  }

 private:
  const Problem& problem_;
  HeadGates head_{};
  Fetched gate_, beta_;
};

// A lane's raw gates wait where it will write the updating K, and the rest of float32 ones in P and T.
template <class Config>
class ChannelGateLoader {
 public:
  DEVICE ChannelGateLoader(const Problem& problem, const Span& span, Seat seat)
      : problem_(problem),
        gates_(problem.gates, span.request, span.row + seat.thread, span.head, int(seat.thread) < span.count),
        bias_(problem.gates.bias, int(seat.thread) < problem.key_dim, span.head, seat.thread) {
    const Reals& coming = seat.thread < kChunkTokens ? problem.gates.gate : problem.gates.beta;
    const int token = seat.thread % kChunkTokens;
    if (reaches_ahead(span, token))
      ptx::prefetch_to_l2(coming.address(span.request, span.row + kAhead + token, span.head));
  }

  DEVICE void fill(const Stage<Config>& stage, const Span& span) const {
    constexpr int kRowChunks = kPanelChannels / kChunkChannels, kRowsAtOnce = kWarpgroupThreads / kRowChunks;
    const Reals& gate = problem_.gates.gate;
    const int token = stage.thread, chunk = token % kRowChunks, channel = chunk * kChunkChannels;
    const int first = token / kRowChunks, count = channel < problem_.key_dim ? span.count - first : 0;
    const uint32_t start = stage.address(stage.kUpdatingK) + Panel::offset(first, chunk);
    const char* row = gate.address(span.request, span.row + first, span.head, channel);
    UNROLL
    for (int i = 0; i < kChunkTokens; i += kRowsAtOnce, row += kRowsAtOnce * gate.strides[1]) {
      const uint32_t place = start + i * kSlabRowBytes;
      const char* raw = i < count ? row : gate.data;
      ptx::copy_async(place, raw, i < count);
      if (gate.dtype == Real::fp32)
        ptx::copy_async(place + stage.kP - stage.kUpdatingK, raw + sizeof(Chunk), i < count);
    }
    stage.factors.decays[stage.thread] = bias_.value();
    if (token < kChunkTokens) {
      stage.factors.beta[token] = token < span.count ? gates_.beta() : 0;
      stage.factors.of_key[token] = 1, stage.factors.of_query[token] = problem_.scale;
    }
    if (token == 0) stage.factors.rate = gates_.rate();
  }

 private:
  const Problem& problem_;
  FetchedGates gates_;
  Fetched bias_;
};

}  // namespace attngen::linear::chunks
