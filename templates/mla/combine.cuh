// Joins the parts of the requests that several teams or a pack shared, in a fixed order:
//   weight_i = 2^(max_i - max),   sum = sum of weight_i sum_i,   O = sum of weight_i factor_i O_i
#pragma once

#include "device/channels.cuh"
#include "device/ptx/shared.cuh"
#include "mla/epilogue.cuh"
#include "mla/schedule.cuh"

namespace attngen::mla {

// For one block fewer on a multiprocessor.
#if __CUDA_ARCH__ > 900
constexpr bool kCombineNeedsRegisters = true;
#else
constexpr bool kCombineNeedsRegisters = kKnowsPacks;
#endif

static_assert(kCombineWarps <= kManyParts && kSpanChannels == kWarpLanes * Channels::kCount);

// Parts come through a warp's inbox in shared memory, so that a short loop has many of them in flight.
struct SpanPart {
  static constexpr int kLaneChunks = kPartValueBytes / 2;

  Chunk outputs[kLaneChunks][kWarpLanes];
  float scales[Parts::kMostShares];

  DEVICE Channels of_lane() const {
    const auto chunk = [&](int index) { return Chunk(outputs[index][ptx::lane()]); };
    if constexpr (kKnowsPacks) {
      Channels channels;
      UNROLL
      for (int i = 0; i < Channels::kCount; ++i)
        channels.values[i] = __uint_as_float(chunk(i / 4).words[i % 4]);
      return channels;
    } else {
      return Channels::from<Dtype::fp16>(chunk(0));
    }
  }
};
// What a warp then leaves there for the first of its crew.
struct JoinedSpan {
  Channels outputs[kWarpLanes];
  PartTotal total;
};
static_assert(sizeof(SpanPart) == span_part_bytes(kPartValueBytes) &&
              sizeof(JoinedSpan) <= 2 * sizeof(SpanPart));

template <class Contents>
DEVICE Contents* inbox_of(const Params& params, int warp) {
  return reinterpret_cast<Contents*>(&ptx::shared_storage<SpanPart>() + warp * params.parts_at_once);
}

DEVICE PartTotal no_part() { return {ATTNGEN_MINUS_INFINITY, 0, 0, ATTNGEN_MINUS_INFINITY}; }

// A lane's channels of the parts so far, which make a part themselves. The whole warp calls its functions.
class JoinedParts {
 public:
  PartTotal total = no_part();  // its max_score is kept only while the maximum is infinite
  Channels output{};

  // Each lane has the total of the part `lane % kManyParts` that is to be added, and weighs it for all.
  DEVICE void expect(const PartTotal& part) {
    const auto larger = [](float a, float b) { return fmaxf(a, b); };
    const float max = fmaxf(total.max, ptx::reduce_lanes<kManyParts>(part.max, larger));
    float rescale = rescale_factor(total.max, max), weight = rescale_factor(part.max, max);
    if (isinf(max)) {  // scores that differ at all are then too far apart for the lower to count
      const float best = fmaxf(total.max_score, ptx::reduce_lanes<kManyParts>(part.max_score, larger));
      rescale = total.max_score == best;
      weight = part.max_score == best;
      total.max_score = best;
    }
    const float sum =
        ptx::reduce_lanes<kManyParts>(part.sum * weight, [](float a, float b) { return a + b; });
    total = {max, total.sum * rescale + sum, 1, total.max_score};
    output = output.times(rescale);
    weight_ = weight * part.factor;
  }

  DEVICE void add(int part, const Channels& channels, float scale) {
    const float weight = __shfl_sync(ptx::kAllLanes, weight_, part) * scale;
    UNROLL
    for (int i = 0; i < Channels::kCount; ++i) output.values[i] += channels.values[i] * weight;
  }

 private:
  float weight_ = 0;
};

// Of the parts that fall to one member of a crew.
template <class Config>
DEVICE JoinedParts join_parts(const Params& params, const PartSlots& slots, int row, int channel, int member,
                              int crew, SpanPart* inbox) {
  const Parts& parts = params.parts;
  const int share = parts.share_channels.quotient(channel), all = ptx::uniform(slots.count());
  JoinedParts joined;
  NO_UNROLL
  for (int first = member * params.parts_at_once; first < all; first += crew * params.parts_at_once) {
    const int count = lesser(all - first, params.parts_at_once), own = ptx::lane() % kManyParts;
    const int own_row = params.partial_row(slots[first + own], row);
    const PartTotal total = own < count ? parts.totals[own_row] : no_part();
    const int scales = ptx::lane() / kManyParts * Parts::kMostShares / 2;
    __syncwarp();  // the scales before have been read
    if (own < count && !kKnowsPacks) {
      ptx::copy_async(ptx::shared_address(inbox[own].scales + scales),
                      parts.scales + own_row * Parts::kMostShares + scales, true);
    }
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const char* output = part_output<Config>(parts, params.partial_row(slots[first + i], row));
      UNROLL
      for (int chunk = 0; chunk < SpanPart::kLaneChunks; ++chunk)
        ptx::copy_async(ptx::shared_address(inbox[i].outputs[chunk] + ptx::lane()),
                        output + kPartValueBytes * channel + sizeof(Chunk) * chunk, true);
    }
    joined.expect(total);
    ptx::drain_copies();
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < count; ++i)
      joined.add(i, inbox[i].of_lane(), kKnowsPacks ? 1 : inbox[i].scales[share]);
  }
  return joined;
}

// Gives a crew's first warp what all of them have joined. The whole block calls this.
DEVICE void join_crew(const Params& params, JoinedParts& joined, int warp, int member, int crew) {
  const auto of_member = [&](int index) { return inbox_of<JoinedSpan>(params, warp - member + index); };
  __syncwarp();
  if (ptx::lane() == 0) of_member(member)->total = joined.total;
  of_member(member)->outputs[ptx::lane()] = joined.output;
  __syncthreads();
  if (member == 0) {
    const int own = ptx::lane() % kManyParts;
    joined = {};
    joined.expect(own < crew ? of_member(own)->total : no_part());
#pragma unroll 2
    for (int i = 0; i < crew; ++i) joined.add(i, of_member(i)->outputs[ptx::lane()], 1);
  }
  __syncthreads();
}

template <class Config>
DEVICE void store_joined(const Problem& problem, const Query& query, int channel, const JoinedParts& joined) {
  const float factor = normalize<Config>(problem, query, {joined.total.max, joined.total.sum}, channel == 0);
  Channels output = joined.output.times(factor);
  const int pair = InverseRope::kMostFrequencies - (Config::kLatentDim - channel) / 2;
  if (problem.rotates_back() && pair >= 0) {
    const int64_t position = problem.inverse_rope.position_of(query.outer, query.token);
    UNROLL
    for (int i = 0; i < Channels::kCount; i += 2)
      problem.inverse_rope.angle(position, pair + i / 2).undo(output.values[i], output.values[i + 1]);
  }
  const auto word = [&](int i) {
    return pack_results<Config::kDtype>(output.values[i], output.values[i + 1]);
  };
  *reinterpret_cast<uint4*>(query.in(problem.out) + 2 * channel) = {word(0), word(2), word(4), word(6)};
}

// A request, and the parts of it that the block joins. There may be none.
struct Split {
  int request;
  PartSlots slots;
};

// There are `combiners` blocks for each request or, if the teams are fewer and there are no packs, for the
// end of each stretch.
DEVICE Split find_split(const Params& params) {
  const Schedule& schedule = params.schedule;
  const int candidate = blockIdx.x / params.combiners;
  if (params.problem.has_packs()) {
    if (!params.problem.has_row(candidate, 0)) return {};
    return {candidate, PartSlots::with_packs(params.problem, with_packs(params), candidate)};
  }
  if (!is_stream_k(schedule)) return {};
  const int stretch = schedule.stretch();
  const bool by_team = schedule.teams < schedule.requests;
  const int request = by_team ? requests_before(schedule, (candidate + 1) * stretch) : candidate;
  if (request >= schedule.requests || !params.problem.has_row(request, 0)) return {};
  const SplitTeams teams = schedule.split_teams(request, stretch);
  return by_team && teams.first != candidate ? Split{} : Split{request, PartSlots::of_split(teams)};
}

// Where the parts are many and the spans few, a crew of neighbouring warps shares those of each span.
DEVICE int crew_bits_for(const Params& params, int parts, int spans) {
  constexpr int kFewestOfWarp = 8;
  int bits = 0;
  while (2 << bits <= kCombineWarps && kFewestOfWarp << bits < parts &&
         2 * spans << bits <= params.combiners * kCombineWarps)
    ++bits;
  return bits;
}

template <class Config>
DEVICE void combine(const Params& params) {
  constexpr int kRowSpans = ceil_div(Config::kLatentDim, kSpanChannels);
  const auto [request, slots] = find_split(params);
  const int spans = params.problem.most_rows() * kRowSpans, warp = ptx::uniform(threadIdx.x / kWarpLanes);
  const int crew_bits = ptx::uniform(crew_bits_for(params, slots.count(), spans));
  const int crew = 1 << crew_bits, crews = kCombineWarps >> crew_bits, member = warp & (crew - 1);
  SpanPart* const inbox = inbox_of<SpanPart>(params, warp);

  ptx::wait_for_previous_kernel();
  if (ptx::uniform(slots.count()) < 2) return;
  NO_UNROLL
  for (int first = blockIdx.x % params.combiners * crews; first < spans; first += params.combiners * crews) {
    const int span = first + (warp >> crew_bits), row = span / kRowSpans;
    const int channel = span % kRowSpans * kSpanChannels + Channels::kCount * ptx::lane();
    const bool exists = ptx::uniform(span < spans && params.problem.has_row(request, row));
    JoinedParts joined;
    // Lanes past the row's end repeat its last channels.
    if (exists)
      joined = join_parts<Config>(params, slots, row, lesser(channel, Config::kLatentDim - Channels::kCount),
                                  member, crew, inbox);
    if (crew > 1) join_crew(params, joined, warp, member, crew);
    if (exists && member == 0 && channel < Config::kLatentDim)
      store_joined<Config>(params.problem, params.problem.query(request, row), channel, joined);
  }
}

}  // namespace attngen::mla
