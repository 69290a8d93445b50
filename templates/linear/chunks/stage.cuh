// One chunk in shared memory: its queries and keys, and all that follows from them without the state.
//
// With G the sums of the log decays from the chunk's start, and <y, k> = sum of y_i k_j exp(G_i - G_j):
//   P = <q, k> for j <= i        L = beta_i <k, k> for j < i        T = (I + L)^-1 diag(beta)
// The norms of q and k, and a decay that all channels share, stay apart as a factor for each token.
#pragma once

#include "device/fragment.h"
#include "device/products.cuh"
#include "device/ptx/barriers.cuh"
#include "linear/chunks/work.cuh"
#include "linear/gates.cuh"

namespace attngen::linear::chunks {

constexpr int kBandRows = 16, kBands = kChunkTokens / kBandRows;  // a warp has one band
constexpr int kPanelChannels = 128;                               // of keys, in one product

constexpr int kFirstStageBarrier = 1, kGateBarrier = 5, kSpanBarrier = 6;

using Square = SwizzledTile<kChunkTokens, kChunkTokens>;
using Panel = SwizzledTile<kChunkTokens, kPanelChannels>;

template <class Spec>
struct Config {
  static constexpr Dtype kDtype = Spec::dtype;
  static constexpr int kKeyDim = Spec::key_dim;
  static constexpr int kStages = Spec::key_stages;
  static constexpr int kSheets = Spec::rows / kSheetRows;           // that a block may have at once
  static constexpr bool kSubtracts = Spec::mixer != Mixer::mamba2;  // the delta rule
  static constexpr bool kHasChannelGates = Spec::mixer == Mixer::kda;
  static constexpr int kPanels = kKeyDim / kPanelChannels;
  static_assert(kPanels == 1 || !kSubtracts);
};

// Where blocks may have two sheets, a chunk without results has code of its own. Elsewhere the time saved is
// not worth it.
template <class Config>
DEVICE bool uses_queries(const Span& span) {
  return Config::kSheets == 1 || span.answers();
}

struct Factors {
  Span span;  // so that no warpgroup needs registers to follow the chunks
  float beta[kChunkTokens];
  float of_key[kChunkTokens];    // 1 / |k|; in Mamba-2, beta
  float of_query[kChunkTokens];  // scale / |q|
};

struct HeadGateFactors : Factors {
  float log_decays[kChunkTokens];  // G
  float of_recall[kChunkTokens];   // of S k:  of_key exp(G)
  float of_answer[kChunkTokens];   // of S q:  of_query exp(G)
  float of_update[kChunkTokens];   // of u kᵀ: of_key exp(G_last - G)
  float decay;                     // exp(G_last)
};

// The tiles take the decays here.
struct ChannelGateFactors : Factors {
  float band_decays[kBands][kPanelChannels];
  float decays[kPanelChannels];  // exp(G_last); while the gates are read, their biases
  float rate;                    // the head's
};

// A thread's place in its warpgroup.
struct Seat {
  unsigned thread;

  // Addresses that follow from a seat would be hoisted out of the loop over chunks, and spill, if they did
  // not seem to depend on a count of that loop.
  DEVICE explicit Seat(int count = 0) : thread((threadIdx.x + varying_zero(count)) % kWarpgroupThreads) {}

  DEVICE int lane() const { return thread % kWarpLanes; }
  DEVICE int band() const { return thread / kWarpLanes; }
  DEVICE int row(int half) const { return band() * kBandRows + fragment::row(lane(), half); }
  // Of the lane's two columns in a group of eight.
  DEVICE float2 pair_of(const float* vector, int eight) const {
    return *reinterpret_cast<const float2*>(vector + fragment::column(lane(), 2 * eight));
  }
};

// As one thread sees it.
template <class Config>
struct Stage : Seat {
  using Keys = SwizzledTile<kChunkTokens, Config::kKeyDim>;
  using Factors = std::conditional_t<Config::kHasChannelGates, ChannelGateFactors, HeadGateFactors>;

  // Where the tiles start.
  static constexpr int kQ = 0, kK = Keys::kBytes;
  static constexpr int kP = 2 * Keys::kBytes, kT = kP + Square::kBytes;  // T is held transposed
  static constexpr int kUpdatingK = Config::kHasChannelGates ? kT + Square::kBytes : kK;  // K exp(G_last - G)
  static constexpr int kBytes =
      kT + Config::kSubtracts * Square::kBytes + Config::kHasChannelGates * Keys::kBytes;

  unsigned char* tiles;
  unsigned char* values;  // a square for each sheet
  Factors& factors;
  int barrier;  // of the warpgroup that prepares it

  DEVICE uint32_t address(int tile) const { return ptx::shared_address(tiles) + tile; }
  template <class T = Chunk>
  DEVICE T& at(int tile, int row, int chunk) const {
    return *reinterpret_cast<T*>(tiles + tile + Square::offset(row, chunk));
  }
  // The same, but with addresses that are worked out anew, and not kept in registers.
  DEVICE Stage unhoisted(int count) const {
    return {Seat(count), tiles + varying_zero(count) * kBytes, values, factors, barrier};
  }
  DEVICE void sync() const { ptx::named_barrier_sync(barrier, kWarpgroupThreads); }
};

// It starts shared memory, which is aligned as the tiles need.
template <class Config>
struct Stages {
  unsigned char tiles[Config::kStages][Stage<Config>::kBytes];
  // KDA has room only for those of the chunk that the state is at.
  unsigned char values[Config::kHasChannelGates ? 1 : Config::kStages][Config::kSheets * Square::kBytes];
  typename Stage<Config>::Factors factors[Config::kStages];

  DEVICE Stage<Config> at(int index, Seat seat) {
    return {seat, tiles[index], values[Config::kHasChannelGates ? 0 : index], factors[index],
            kFirstStageBarrier + index};
  }
};

// 16 x 16 elements of an accumulator are four pairs. Pair i lies in half i % 2, and in the eight columns i
// / 2.
using Block = float[8];
using PackedBlock = uint32_t[4];

// A lane's share of 64 rows with a column for each token: as an accumulator, and as an operand.
using Tokens = float[kChunkTokens / 2];
using PackedTokens = PackedBlock[kBands];

template <int kSize>
DEVICE void clear(float (&values)[kSize]) {
  UNROLL
  for (float& value : values) value = 0;
}

template <Dtype kDtype>
DEVICE void pack_block(PackedBlock& packed, const float* block) {
  UNROLL
  for (int i = 0; i < 4; ++i) packed[i] = ptx::pack<kDtype>(block[2 * i], block[2 * i + 1]);
}

// Into the warp's band of a square.
template <class Config>
DEVICE void store_packed(const Stage<Config>& stage, int tile, int column_block, const PackedBlock& packed) {
#if __CUDA_ARCH__ >= 900
  const uint32_t start =
      Square::offset(stage.band() * kBandRows + stage.lane() % kBandRows, stage.lane() / kBandRows);
  ptx::store_matrices(stage.address(tile) + Square::advance(start, 0, 2 * column_block), packed);
#else
  UNROLL
  for (int i = 0; i < 4; ++i)
    stage.at(tile, stage.row(i % 2), 2 * column_block + i / 2).words[stage.lane() % 4] = packed[i];
#endif
}

template <Dtype kDtype, class Config>
DEVICE void store_block(const Stage<Config>& stage, int tile, int column_block, const float* block) {
  PackedBlock packed;
  pack_block<kDtype>(packed, block);
  store_packed(stage, tile, column_block, packed);
}

template <Dtype kDtype>
DEVICE uint32_t scaled_pair(uint32_t pair, float low, float high) {
  const float2 x = ptx::unpack<kDtype>(pair);
  return ptx::pack<kDtype>(x.x * low, x.y * high);
}

}  // namespace attngen::linear::chunks
