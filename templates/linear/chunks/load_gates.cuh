// Brings a chunk's gates into a stage. A warpgroup makes a loader before the stage is free, which
// starts its reads, and then calls `fill`. Copies that `fill` starts must have landed before the stage is
// used.
#pragma once

#include "linear/chunks/stage.cuh"

namespace attngen::linear::chunks {

// A thread of the first two warps has a token. Those past the chunk's end change nothing.
template <class Config>
class HeadGateLoader {
 public:
  DEVICE HeadGateLoader(const Problem& problem, const Span& span, Seat seat)
      : gates_(problem.gates, span.request, span.row + seat.thread, span.head,
               int(seat.thread) < span.count) {}

  DEVICE void fill(const Stage<Config>& stage, const Span& span) const {
    const int token = stage.thread;
    if (token >= kChunkTokens) return;
    const TokenGates gates = token < span.count ? gates_.activated() : TokenGates{};
    stage.factors.beta[token] = gates.beta;
    if (!Config::kSubtracts) stage.factors.of_key[token] = gates.beta, stage.factors.of_query[token] = 1;
    const float sum = ptx::inclusive_sum(gates.log_decay);
    if (token < kWarpLanes) stage.factors.log_decays[token] = sum;
    __syncwarp();
    ptx::named_barrier_sync(kLoaderBarrier, kChunkTokens);
    if (token >= kWarpLanes) stage.factors.log_decays[token] = stage.factors.log_decays[kWarpLanes - 1] + sum;
  }

 private:
  FetchedGates gates_;
};

// A lane's raw gates wait where it will write the updating K, and the rest of float32 ones in P and T.
template <class Config>
class ChannelGateLoader {
 public:
  DEVICE ChannelGateLoader(const Problem& problem, const Span& span, Seat seat)
      : problem_(problem),
        gates_(problem.gates, span.request, span.row + seat.thread, span.head, int(seat.thread) < span.count),
        bias_(problem.gates.bias, int(seat.thread) < problem.key_dim, span.head, seat.thread) {}

  DEVICE void fill(const Stage<Config>& stage, const Span& span) const {
    constexpr int kRowChunks = kPanelChannels / kChunkChannels;
    const Reals& gate = problem_.gates.gate;
    const int token = stage.thread, chunk = token % kRowChunks, channel = chunk * kChunkChannels;
    NO_UNROLL
    for (int row = token / kRowChunks; row < kChunkTokens; row += kWarpgroupThreads / kRowChunks) {
      const bool exists = row < span.count && channel < problem_.key_dim;
      const char* raw = exists ? gate.address(span.request, span.row + row, span.head, channel) : gate.data;
      ptx::copy_async(stage.address(stage.kUpdatingK) + Panel::offset(row, chunk), raw, exists);
      if (gate.dtype == Real::fp32)
        ptx::copy_async(stage.address(stage.kP) + Panel::offset(row, chunk), raw + sizeof(Chunk), exists);
    }
    stage.factors.decays[stage.thread] = bias_.value();
    if (token < kChunkTokens) stage.factors.beta[token] = token < span.count ? gates_.beta() : 0;
    if (token == 0) stage.factors.rate = gates_.rate();
  }

 private:
  const Problem& problem_;
  FetchedGates gates_;
  Fetched bias_;
};

template <class Config>
using GateLoader =
    std::conditional_t<Config::kHasChannelGates, ChannelGateLoader<Config>, HeadGateLoader<Config>>;

}  // namespace attngen::linear::chunks
