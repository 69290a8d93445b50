// Decode on mma.sync and cp.async. All warps of a block hold the same query rows, and each streams its own
// steps of keys through its own buffers, with no barrier between them until a segment ends.
//
// An output of more than 256 channels is too much for a warp's registers. Then a squad of warps takes each
// step together. They divide the channels of Q, K and V, and add up their shares of the scores.
#pragma once

#include "attention/decode/combine.cuh"
#include "attention/decode/key_lists.cuh"
#include "attention/decode/segment_queue.cuh"
#include "attention/decode/step_rows.cuh"
#include "attention/parts/bad_values.cuh"
#include "attention/parts/config.cuh"
#include "attention/parts/gather.cuh"
#include "attention/parts/unused_rows.cuh"
#include "attention/parts/warp_rows.cuh"
#include "device/ptx/barriers.cuh"
#include "device/ptx/cluster.cuh"

namespace attngen::decode {

template <class Spec>
struct PortableConfig : attention::CommonConfig<Spec> {
  static constexpr int kKeyStages = Spec::key_stages;     // of K and V, for each warp
  static constexpr Option kKeyBlocks = Spec::key_blocks;  // a list names the blocks of keys to attend
  static constexpr Option kSage = Option::off;            // only prefill takes Sage's scales
  static constexpr int kSquadWarps = Spec::squad_warps;
};

template <class Config>
struct Storage {
  static constexpr int kWarps = Config::kThreads / 32, kSquadWarps = Config::kSquadWarps;
  static constexpr int kWarpChannels = Config::kDimV / kSquadWarps;
  static_assert(kWarps % kSquadWarps == 0, "a head size of 512 needs 4 or 8 warps");
  using Keys = StepRows<Config, attention::Side::keys>;
  using Values = StepRows<Config, attention::Side::values>;

  struct Stage {
    typename Keys::Buffer k;
    typename Values::Buffer v;
  };
  union WarpSpace {
    Stage stages[Config::kKeyStages];
    float sums[Config::kRows][kWarpChannels];            // once the warp's last step is done
    uint32_t listed[sizeof(stages) / sizeof(uint32_t)];  // before its first
  };

  DEVICE static int holder(int squad, int channel) {
    return kSquadWarps == 1 ? squad : squad * kSquadWarps + channel / kWarpChannels;
  }
  DEVICE static int within_warp(int channel) { return kSquadWarps == 1 ? channel : channel % kWarpChannels; }
  // Every warp of a squad has a copy.
  DEVICE float* total(int squad, int row, int channel) { return &totals[holder(squad, channel)][row].x; }
  // Moves the groups of eight channels about, so that the rows of a fragment lie in different banks.
  DEVICE float* sums(int squad, int row, int channel) {
    return &warps[holder(squad, channel)].sums[row][within_warp(channel) ^ row % 4 * 8];
  }

  WarpSpace warps[kWarps];
  SwizzledTile<Config::kRows, Config::kDimQk> q;
  float4 score_shares[kSquadWarps == 1 ? 1 : 2 * kWarps * 64];  // of two steps, in turn
  float2 totals[kWarps][Config::kRows];
  Segment segments[2];  // the current one and the next
  SegmentQueue<Config> queue;
  int bad_page;  // that the current segment met, or 0
  int passes;    // the segments that a block of one tile has taken
};

template <class Config>
class Block {
 public:
  DEVICE Block(const Params& params, Storage<Config>& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void run() {
    prefetch_page_table();
    if (threadIdx.x == 0) storage_.bad_page = 0;
    if (threadIdx.x == 0 && !is_clustered()) params_.partials.continued[blockIdx.x].parts = 0;
    if (is_balanced()) {
      storage_.queue.start(problem_, params_.schedule, storage_.segments[0]);
    } else if (threadIdx.x == 0) {
      take_usual_segment(storage_.segments[0]);
    }
    __syncthreads();
    for (int current = 0; storage_.segments[current].parts != 0; current ^= 1) {
      Segment &segment = storage_.segments[current], &next = storage_.segments[current ^ 1];
      if (ptx::uniform(segment.parts) != kNotYetTaken) {
        attend(segment, next);
        __syncthreads();
        const bool is_spoiled = segment.tile.is_spoiled();
        join_warps(segment);
        if (is_clustered(segment)) join_cluster(segment);
        if (!is_balanced() && !problem_.cu_seqlens_q && !is_spoiled) return;
        if (is_spoiled && warp() == 0) report(unhoisted_params(segment).problem, segment.tile.sequence.index);
        if (!is_balanced() && !is_longer_than_expected(segment.tile.sequence.index)) break;
      }
      if (!is_balanced() && threadIdx.x == 0) take_own_segment(unhoisted_params(segment), next);
      __syncthreads();
    }
    if (problem_.cu_seqlens_q && warp() == kWarps - 1) attention::sweep_unused_rows<Config>(problem_);
  }

 private:
  using Shared = Storage<Config>;
  using Rows = attention::WarpRows<Config, Config::kRows / 16, kStepKeys, Shared::kWarpChannels>;
  using Skipper = attention::Skipper<Config::kRows / 16>;
  using KeyPlace = attention::KeyPlace;
  using Keys = typename Shared::Keys;
  using Values = typename Shared::Values;
  static constexpr int kWarps = Shared::kWarps, kStages = Config::kKeyStages;
  static constexpr int kSquadWarps = Config::kSquadWarps, kSquads = kWarps / kSquadWarps;
  static constexpr int kQueryRows =
      greater(Config::kRows / kWarps, Config::kIs8Bit ? 8 : 1);  // that a warp copies
  static constexpr int kRowThreads = Config::kDimV / 8, kRowsAtOnce = Config::kThreads / kRowThreads;
  static_assert(Config::kRows % kRowsAtOnce == 0);
  static constexpr int kClusterLoads = 8;
  static constexpr int kNotYetTaken = -1;  // in place of a segment's parts
  using Queries = attention::QueryGather<Config, decltype(Shared::q), kQueryRows>;

  DEVICE static int warp() { return ptx::uniform(threadIdx.x / 32); }
  DEVICE static int squad() { return kSquads == 1 ? 0 : unsigned(warp()) / kSquadWarps; }

  DEVICE bool is_balanced() const { return params_.schedule.blocks_per_tile.value == 0; }
  DEVICE bool is_clustered() const { return ptx::kHasClusters && params_.schedule.is_clustered; }
  DEVICE bool is_clustered(const Segment& segment) const { return is_clustered() && segment.parts > 1; }
  DEVICE bool is_longer_than_expected(int request) const {
    const int32_t* offsets = problem_.cu_seqlens_q;
    return offsets && int64_t{offsets[request + 1]} - offsets[request] > params_.schedule.expected_tokens;
  }

  // In a brief call, fetching instructions is much of the time, and those at a kernel's start come soonest.
  // So the way for unusual requests lies at the end of the loop.
  DEVICE void take_usual_segment(Segment& segment) const {
    attention::Sequence sequence;
    const bool is_usual =
        attention::find_usual_sequence(problem_, request_of_block(params_.schedule, blockIdx.x), sequence);
    if (!is_usual) sequence.q_rows = sequence.q_len = sequence.kv_len = 0;
    segment = own_segment<Config>(problem_, params_.schedule, sequence, blockIdx.x, 0);
    storage_.passes = is_usual;
    if (!is_usual) segment.parts = kNotYetTaken;
  }

  DEVICE void take_own_segment(const Params& params, Segment& segment) const {
    const auto sequence =
        attention::sequence_at(params.problem, request_of_block(params.schedule, blockIdx.x));
    segment = own_segment<Config>(params.problem, params.schedule, sequence, blockIdx.x, storage_.passes++);
  }

  // For rare work, which must not be hoisted out of the loop.
  DEVICE const Params& unhoisted_params(const Segment& segment) const {
    return (&params_)[varying_zero(segment.parts + 1)];
  }

  // Pages cannot be looked up before the lengths have come, but a small table can travel along with them.
  DEVICE void prefetch_page_table() const {
    constexpr int kLineEntries = 32;
    const int line = threadIdx.x * gridDim.x + blockIdx.x;
    if (line < params_.page_table_lines) ptx::prefetch_to_l2(problem_.page_table.data + line * kLineEntries);
  }

  DEVICE Keys keys(const Tile& tile, int stage) const {
    return {problem_, space_.stages[stage].k, tile.kv_head, member_};
  }
  DEVICE Values values(const Tile& tile, int stage) const {
    return {problem_, space_.stages[stage].v, tile.kv_head, member_};
  }

  DEVICE bool has_key_list() const { return enabled(Config::kKeyBlocks, problem_.key_blocks.lists.data); }
  DEVICE bool has_custom_mask() const { return enabled(Config::kCustomMask, problem_.mask.blocks.data); }

  // The place that every lane has for a step with nothing to attend.
  DEVICE static KeyPlace skipped() { return {0, -2}; }
  DEVICE bool is_skipped(KeyPlace place) const {
    return (has_key_list() || has_custom_mask()) && place.token == skipped().token;
  }

  DEVICE attention::KeySpan span(const Tile& tile, int step) const {
    return has_key_list() ? listed_span(problem_.key_blocks, tile, step, ptx::lane() % kStepKeys)
                          : tile.keys.span(step, kStepKeys);
  }

  DEVICE KeyPlace locate_step(const Tile& tile, int step, Tile& shared_tile) const {
    const attention::KeySpan keys = span(tile, step);
    const int column = ptx::lane() % kStepKeys;
    if ((has_key_list() || has_custom_mask()) && __all_sync(ptx::kAllLanes, keys.end == 0)) return skipped();
    if (has_custom_mask()) {
      const attention::Query query = tile.query(ptx::lane() % Config::kRows);
      const attention::MaskSummary summary =
          tile.is_real(query) ? attention::summarize(problem_.mask, tile.sequence.index, query, query,
                                                     keys.first, lesser(keys.first + kStepKeys, keys.end) - 1)
                              : attention::MaskSummary{};
      attention::check_mask_blocks(problem_, shared_tile, summary);
      if (!__any_sync(ptx::kAllLanes, summary.shows_some())) return skipped();
    }
    if (has_key_list() && keys.first + column < tile.keys.begin) return {0, -1};
    return attention::locate_key<Config>(problem_, tile.sequence, keys, column);
  }

  // The first warp calls this, before the barrier that starts the next segment.
  DEVICE void report(const Problem& problem, int request) const {
    attention::report_lengths_and_scales(problem, request);
    if (threadIdx.x == 0) attention::report_page(problem, request, storage_.bad_page);
  }

  // All add in the same order, and so agree on every bit. A warp cannot get two steps ahead of another.
  DEVICE void add_up_shares(float (&scores)[8]) {
    static_assert(Config::kRows == 16 && Config::kDimQk % (kSquadWarps * kSlabChannels) == 0);
    const int first_warp = squad() * kSquadWarps;
    float4* shares = &storage_.score_shares[(share_buffer_ * kWarps + first_warp) * 64 + ptx::lane()];
    share_buffer_ ^= 1;
    UNROLL
    for (int i = 0; i < 8; i += 4)
      shares[member_ * 64 + 8 * i] = {scores[i], scores[i + 1], scores[i + 2], scores[i + 3]};
    ptx::named_barrier_sync(1 + squad(), 32 * kSquadWarps);
    UNROLL
    for (int i = 0; i < 8; i += 4) {
      float4 sum = shares[8 * i];
      UNROLL
      for (int other = 1; other < kSquadWarps; ++other) {
        const float4 share = shares[other * 64 + 8 * i];
        sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
      }
      scores[i] = sum.x, scores[i + 1] = sum.y, scores[i + 2] = sum.z, scores[i + 3] = sum.w;
    }
  }

  // One warp's step, whose copies have landed in `stage`.
  DEVICE void attend_step(const Tile& tile, int step, int stage, const KeyPlace& place, Rows& rows,
                          Skipper& skipper) {
    __syncwarp();
    // S = Q Kᵀ
    using QShare = SwizzledTile<Config::kRows, Config::kDimQk / kSquadWarps>;
    const warp::Operand<QShare> queries{ptx::shared_address(&storage_.q) + member_ * QShare::kBytes};
    rows.multiply_keys_by([&](auto& scores) {
      keys(tile, stage).add_scores(scores, queries, place);
      if constexpr (kSquadWarps > 1) add_up_shares(scores[0]);
    });
    rows.apply_masks([&](const auto& rules) {
      if (has_key_list() && problem_.key_blocks.step_blocks > 1) return mask_of_blocks<Config>(rules, step);
      return rules.mask_of_step([&] { return span(tile, step); },
                                tile.keys.needs_mask(step) || has_custom_mask());
    });
    if (!rows.is_negligible(skipper)) {
      // P = softmax(S)
      if (Config::kSkipsSoftmax) values(tile, stage).start(place);
      rows.take_softmax();
      // O += P V
      if (Config::kSkipsSoftmax) await_values();
      rows.multiply_values_by(
          [&](auto& output, auto& weights) { values(tile, stage).add_values(output, weights, place); });
    }
    __syncwarp();
  }

  DEVICE void attend(Segment& segment, Segment& next_segment) {
    const Tile tile = segment.tile;
    const int first_step = segment.first_round * kWarps + squad();
    const int end_step = lesser(segment.end_round * kWarps, tile.keys.steps);
    const auto locate = [&](int step) {
      return step < end_step ? locate_step(tile, step, segment.tile) : skipped();
    };
    const auto start = [&](int step, int stage, KeyPlace& place) {
      if (step < end_step && !is_skipped(place)) {
        place.check<Config>(problem_, segment.tile, storage_.bad_page);
        keys(tile, stage).start(place);
        if (!Config::kSkipsSoftmax) values(tile, stage).start(place);
      }
      ptx::commit_copies();
    };

    // places[i] is that of the step i ahead: page ids are fetched a step before they are needed.
    KeyPlace places[kStages + 1];
    UNROLL
    for (int i = 0; i <= kStages; ++i) places[i] = locate(first_step + i * kSquads);
    if (has_key_list() && segment.first_round == 0 && warp() == kWarps - 1)
      check_key_list(problem_, segment.tile, storage_.warps[kWarps - 1].listed);
    const Queries queries(storage_.q, warp() * kQueryRows);
    const bool has_queries = kQueryRows * kWarps == Config::kRows || warp() * kQueryRows < Config::kRows;
    if (has_queries) queries.start(problem_, tile);
    ptx::commit_copies();
    UNROLL
    for (int i = 0; i < kStages; ++i) start(first_step + i * kSquads, i, places[i]);
    if (is_balanced() && warp() == 0) storage_.queue.take(problem_, params_.schedule, next_segment);
    if (warp() == kWarps - 1) attention::check_query_scales<Config>(problem_, segment.tile);
    const int blocks = params_.schedule.working_teams() * params_.schedule.team.value;
    Rows rows(problem_, segment.tile, 0);
    Skipper skipper(problem_.skipping.decode_factor, tile, 0);
    ptx::wait_for_copies<kStages>();
    if (has_queries) {
      queries.finish();
      match_channel_order<Config::kKeyFormat, kQueryRows>(storage_.q, warp() * kQueryRows);
    }
    __syncthreads();

    int stage = 0;
    NO_UNROLL
    for (int step = first_step; step < end_step; step += kSquads) {
      ptx::wait_for_copies<kStages - 1>();
      if (!is_skipped(places[0])) attend_step(tile, step, stage, places[0], rows, skipper);
      UNROLL
      for (int i = 0; i < kStages; ++i) places[i] = places[i + 1];
      // Loads return in order, so after the copies this one would wait for them.
      places[kStages] = locate(step + (kStages + 1) * kSquads);
      hold_back(blocks);
      start(step + kStages * kSquads, stage, places[kStages - 1]);
      stage = stage + 1 == kStages ? 0 : stage + 1;
    }
    if (Config::kSkipsSoftmax && ptx::lane() == 0 && member_ == 0) skipper.report(problem_.skipping);
    publish(rows, tile.live_rows(Config::kRows));
  }

  // Reads beyond those that keep memory busy only queue up, unfairly. Neighbouring heads then drift apart,
  // and a prefill kernel beside this one waits long for its own keys.
  template <int kEnough = kStages - 1>
  DEVICE void hold_back(int blocks) const {
    if constexpr (kEnough > 0) {
      if (kEnough * blocks >= params_.schedule.saturating_blocks) ptx::wait_for_copies<kEnough - 1>();
      hold_back<kEnough - 1>(blocks);
    }
  }

  // Skip-softmax reads a step's values only once it is known to need them. Other warps hide the wait.
  DEVICE static void await_values() {
    ptx::drain_copies();
    __syncwarp();
  }

  DEVICE void publish(const Rows& rows, int live) {
    using Order = typename Values::Order;
    constexpr int kNext = Order::kPerUnit == 1 ? 1 : 2;  // slots, to the next channel
    const int lane = ptx::lane(), me = squad();
    const int first_channel = member_ * Shared::kWarpChannels + Order::channel(fragment::column(lane, 0));
    UNROLL
    for (int band = 0; band < Config::kRows / 16; ++band) {
      UNROLL
      for (int half = 0; half < 2; ++half) {
        if (16 * band + 8 * half >= live) continue;
        const int row = 16 * band + fragment::row(lane, half);
        float factor;
        const RowTotal total = rows.softmax(band).total(
            half, rows.to_log2(), attention::wants_true_maximum<Config>(problem_), factor);
        if (lane % 4 == 0) storage_.totals[me * kSquadWarps + member_][row] = {total.max, total.sum};
        factor *= Values::kFactor;
        const auto sum = [&](int slot) { return rows.output(band)[fragment::element(half, slot)] * factor; };
        UNROLL
        for (int slot = 0; slot < Shared::kWarpChannels / 4; ++slot) {
          if (slot / kNext % 2) continue;
          const int channel = first_channel + Order::channel(fragment::column(0, slot));
          *reinterpret_cast<float2*>(storage_.sums(me, row, channel)) = {sum(slot), sum(slot + kNext)};
        }
      }
    }
  }

  DEVICE void join_warps(const Segment& segment) {
    const int live = segment.tile.live_rows(Config::kRows), channel = threadIdx.x % kRowThreads * 8;
    const bool opening = segment.part == 0;
    if (!opening && threadIdx.x == 0 && !is_clustered()) params_.partials.continued[blockIdx.x] = segment;
    NO_UNROLL
    for (int first = 0; first < live; first += kRowsAtOnce) {
      const int row = first + threadIdx.x / kRowThreads;
      Piece piece = Piece::gather<lesser(kSquads, 4)>(0, row < live ? kSquads : 0, 1, [&](int from) {
        return Piece::load(storage_.total(from, row, channel), storage_.sums(from, row, channel));
      });
      piece.total = attention::spoiled_with(segment.tile, piece.total);
      if (is_clustered(segment)) {
        __syncwarp();
        piece.save(storage_.total(0, row, channel), storage_.sums(0, row, channel),
                   Shared::within_warp(channel) == 0);
      } else if (segment.parts == 1) {
        deliver<Config>(params_, piece, segment.tile, row, channel);
      } else if (row < live) {
        const Partials& partials = params_.partials;
        const int64_t index = partials.row_index(blockIdx.x, opening, row);
        piece.save(partials.totals + 2 * index, partials.sums + index * Config::kDimV + channel,
                   channel == 0);
      }
    }
  }

  // Each block's part lies in the space of its first squad. The cluster's warps share out the rows.
  DEVICE void join_cluster(const Segment& segment) {
    if constexpr (ptx::kHasClusters) {
      constexpr int kWarpRows = ceil_div(32, kRowThreads), kRowWarps = ceil_div(kRowThreads, 32);
      const int live = segment.tile.live_rows(Config::kRows), channel = threadIdx.x % kRowThreads * 8;
      ptx::cluster_sync();
      NO_UNROLL
      for (int first = (warp() / kRowWarps * segment.parts + ptx::block_rank()) * kWarpRows; first < live;
           first += segment.parts * kRowsAtOnce) {
        const int row = first + ptx::lane() / kRowThreads;
        Piece::gather<kClusterLoads>(0, row < live ? segment.parts : 0, 1, [&](int rank) {
          return Piece::load(ptx::in_block(storage_.total(0, row, channel), rank),
                             ptx::in_block(storage_.sums(0, row, channel), rank));
        }).template write_output<Config>(problem_, segment.tile, row, channel);
      }
      ptx::cluster_arrive_relaxed();
      ptx::cluster_wait();  // no block may leave while its memory is being read
    }
  }

  const Params& params_;
  const Problem& problem_;
  Shared& storage_;
  typename Shared::WarpSpace& space_ = storage_.warps[warp()];
  const int member_ = unsigned(warp()) % kSquadWarps;  // of its squad
  int share_buffer_ = 0;
};

template <class Config>
DEVICE void run(const Params& params) {
  static_assert(sizeof(Storage<Config>) == Config::kSharedBytes);
  // Beside a prefill kernel it does not wait. But later kernels wait only for this one, so it must end last.
  const bool is_beside_prefill = params.schedule.allotted_teams;
  if (!is_beside_prefill) ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  Block<Config>(params, ptx::shared_storage<Storage<Config>>()).run();
  if (is_beside_prefill && blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
}

}  // namespace attngen::decode
