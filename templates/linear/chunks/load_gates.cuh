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
    ptx::named_barrier_sync(kFirstLoaderBarrier + threadIdx.x / kWarpgroupThreads, kChunkTokens);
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
