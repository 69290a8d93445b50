// How long a call would take for each way of cutting its tiles and of dividing the card.
#pragma once

#include "attention/prefill/parts.h"

namespace attngen::agenda {

// In two instructions. The planner is brief, so fetching its code is most of its time.
HOST_DEVICE float roughly_divide(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

struct Request {
  int rows, keys;
};

// A batch's lengths, as far as a forecast needs them. Only the rows are exact.
struct Lengths {
  const int32_t *cu_seqlens_q, *kv_lens;
  int batch, q_tokens, kv_room;
  int left, right;  // how far a query sees

  static Lengths of(const attention::Problem& problem) {
    const int chunk = problem.chunk.value ? problem.chunk.value / 2 : attention::kUnbounded;
    return {problem.cu_seqlens_q,
            problem.kv_lens,
            problem.batch,
            problem.q_tokens,
            problem.kv_room,
            lesser(problem.window_left, chunk),
            lesser(problem.window_right, chunk)};
  }
  HOST_DEVICE Request request(int index) const {
    return {attention::rows_of(cu_seqlens_q, index, batch, q_tokens).count,
            clamp(kv_lens[index], 0, kv_room)};
  }
  // By `tokens` queries from `first` on.
  HOST_DEVICE int keys_seen(Request request, int first, int tokens) const {
    const int position = request.keys - request.rows + first;
    return greater(lesser(position + tokens + right, request.keys) - greater(position - left, 0), 1);
  }
};

// The tiles of one job, with their lengths in steps.
struct Load {
  static constexpr int kTileCost = 1;  // of starting and ending a tile

  int tiles, longest, shortest;

  HOST_DEVICE int cost() const { return (longest + shortest + 1) / 2 + kTileCost; }  // of an average tile
  HOST_DEVICE int64_t work() const { return int64_t{tiles} * cost(); }
};

// The jobs of one launch, longest tiles first.
struct Loads {
  const Load* sorted;
  int count;
  int64_t work;
};

constexpr int kMostWaves = 3, kCuttings = 8;

// Parts are counted downwards, so some cuttings aim a little past a whole wave.
HOST_DEVICE float waves_of(int cutting) {
  constexpr uint64_t kSixteenths = 0x30'24'20'1a'14'11'10'00;
  return (kSixteenths >> 8 * cutting & 0xff) / 16.f;
}

// The first job's tiles stay whole as far as they fill waves. What remains is cut into parts of about one
// length, that would fill `waves` more. So there are at most waves * blocks parts, and none for 0 waves.
class Cutting {
 public:
  HOST_DEVICE Cutting(const Loads& loads, int blocks, float waves, int most_parts, bool keeps_parts)
      : blocks_(blocks),
        most_parts_(most_parts),
        whole_waves_(keeps_parts ? 0 : uint32_t(loads.sorted[0].tiles) / blocks),
        rest_(float(loads.work - int64_t{whole_waves_} * blocks * loads.sorted[0].cost())),
        parts_per_step_(roughly_divide(kRoundingUp * waves * blocks, greater(rest_, 1.f))) {}

  HOST_DEVICE int whole_tiles(int rank) const { return rank == 0 ? whole_waves_ * blocks_ : 0; }

  HOST_DEVICE int parts(const Load& load) const {
    const int most = lesser(most_parts_, load.longest / prefill::kFewestPartSteps);
    return greater(int(lesser(load.cost() * parts_per_step_, float(most))), 1);
  }

  HOST_DEVICE float longest_ticket(const Loads& loads) const {
    return roughly_divide(loads.sorted[0].longest, whole_waves_ ? 1 : parts(loads.sorted[0]));
  }

  // The steps until the last block is done. Short tiles fill the gaps; long ones go in waves.
  HOST_DEVICE float steps(const Loads& loads) const {
    constexpr float kPartCost = 2, kCombineCost = 2, kCombineCostOfAWave = 2;
    const float per_block = roughly_divide(1, blocks_);
    float tickets = 0, results = 0, shortest = rest_, in_waves = 0;
    // Of many jobs, some stand for those after them.
    const int stride = ceil_div(loads.count, kMostSampledJobs);
    NO_UNROLL
    for (int rank = 0; rank < loads.count; rank += stride) {
      const Load load = loads.sorted[rank];
      const float tiles = float(load.tiles) * lesser(stride, loads.count - rank) - whole_tiles(rank);
      const int count = parts(load);
      if (tiles == 0) continue;
      const float share = roughly_divide(1, count), cost = Load::kTileCost + (count > 1 ? kPartCost : 0);
      tickets += tiles * count;
      results += count > 1 ? tiles * count : 0;
      shortest = lesser(shortest, load.shortest * share + cost);
      in_waves = greater(in_waves, ceilf((tickets - .5f) * per_block) * shortest);
      if (whole_tiles(rank) == 0) in_waves = greater(in_waves, load.longest * share + cost);
      if ((kMostWaves + 1) * (load.longest + cost) < rest_ * per_block) break;  // nor is any later one cut
    }
    const float evenly = (rest_ + results * (Load::kTileCost + kPartCost)) * per_block;
    const float combining = results > 0 ? kCombineCost + kCombineCostOfAWave * results * per_block : 0;
    return float(whole_waves_) * loads.sorted[0].cost() + greater(evenly, in_waves) + combining;
  }

 private:
  static constexpr int kMostSampledJobs = 8;
  static constexpr float kRoundingUp = 1.0001f;  // so that an exact fit is not missed

  int blocks_, most_parts_, whole_waves_;
  float rest_;  // the work after the whole waves
  float parts_per_step_;
};

// The greater of two times, and more where they are close: by `excess` of it where they are equal.
HOST_DEVICE float soft_maximum(float a, float b, float excess) {
  const float most = greater(a, b), ratio = roughly_divide(lesser(a, b), greater(most, 1.f));
  return most * (1 + excess * (ratio * ratio) * (ratio * ratio));
}

// What the decode kernel has to do, in nanoseconds.
struct DecodeTime {
  float on_one_multiprocessor;
  float of_memory;  // for the bytes that both kernels read

  HOST_DEVICE bool exists() const { return on_one_multiprocessor > 0; }
  HOST_DEVICE float on(float multiprocessors) const {
    return soft_maximum(roughly_divide(on_one_multiprocessor, multiprocessors), of_memory, .19f);
  }
};

// Once decode has ended, the tickets that are not yet drawn spread from prefill's `share` of the card over
// all of it. Either forecast may be off, so a division that leaves both kernels some slack wins.
HOST_DEVICE float side_by_side(float prefill_ns, float ticket_ns, float share, float decode_ns) {
  const float undrawn_ns = greater(prefill_ns - decode_ns - ticket_ns, 0.f);
  return soft_maximum(prefill_ns - undrawn_ns * (1 - share), decode_ns, .08f);
}

HOST_DEVICE float one_after_the_other(float prefill_ns, float decode_ns) {
  constexpr float kDecodeStartNs = 4000;
  return prefill_ns + kDecodeStartNs + decode_ns;
}

}  // namespace attngen::agenda
