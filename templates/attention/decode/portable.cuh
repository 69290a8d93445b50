// Decode on mma.sync and cp.async. All warps of a block hold the same query rows, and each streams its own
// steps of keys through its own buffers, with no barrier between them until a segment ends.
//
// An output of more than 256 channels is too much for a warp's registers. Then a squad of warps takes each
// step together. They divide the channels of Q, K and V, and add up their shares of the scores.
#pragma once

#include "attention/decode/join.cuh"
#include "attention/decode/step_queue.cuh"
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
  static constexpr bool kHasRoomForRows = true;
  static constexpr bool kHasRareOptions = attention::CommonConfig<Spec>::kBeams != Option::off;
  static constexpr int kMostBlocksPerSm = Spec::blocks_per_sm + Spec::has_spare_block;  // for clusters
};

template <class Config>
class Block {
 public:
  DEVICE Block(const Params& params, Storage<Config>& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void run() {
    prefetch_page_table();
    if (threadIdx.x == 0) storage_.bad_page = 0;
    if (threadIdx.x == 0 && !is_clustered(params_)) params_.partials.continued[blockIdx.x].parts = 0;
    if (is_balanced() && !kBalancesLate) {
      storage_.queue.start(problem_, params_.schedule, storage_.segments[0]);
    } else if (threadIdx.x == 0) {
      is_balanced() ? void(storage_.segments[0].parts = kNotYetTaken)
                    : take_usual_segment(storage_.segments[0]);
    }
    __syncthreads();
    for (int current = 0; storage_.segments[current].parts != 0; current ^= 1) {
      Segment &segment = storage_.segments[current], &next = storage_.segments[current ^ 1];
      if (ptx::uniform(segment.parts) != kNotYetTaken) {
        attend(segment, next);
        __syncthreads();
        const bool is_spoiled = segment.tile.is_spoiled();
        Join<Config>(params_, storage_, segment).run();
        if (!is_balanced() && !problem_.cu_seqlens_q && !is_spoiled) return;
        if (is_spoiled && warp() == 0) report(unhoisted_params(segment).problem, segment.tile.sequence.index);
        if (!is_balanced() && !is_longer_than_expected(segment.tile.sequence.index)) break;
      } else if (kBalancesLate && is_balanced()) {
        const Params& params = unhoisted_params(segment);
        storage_.queue.start(params.problem, params.schedule, next);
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
  static constexpr int kNotYetTaken = -1;                        // in place of a segment's parts
  // A launch fetches the kernel's first 64 KB of code, and each further 768 bytes take 0.2 µs when they are
  // first run. With the rare options not all fits, so the briefest calls get that room.
  static constexpr bool kBalancesLate =
      Config::kHasRareOptions &&
      (Config::kRows > 16 || Config::kKeyFormat != KvDtype::same || Config::kBias != Option::off);
  using Steps = StepQueue<Config, kSquads, kStages + 1>;
  using Queries = attention::QueryGather<Config, decltype(Shared::q), kQueryRows>;

  DEVICE static int warp() { return ptx::uniform(threadIdx.x / 32); }
  DEVICE static int squad() { return kSquads == 1 ? 0 : unsigned(warp()) / kSquadWarps; }

  DEVICE bool is_balanced() const { return params_.schedule.blocks_per_tile.value == 0; }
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

  DEVICE attention::KeySpan span(const Tile& tile, int step) const {
    return has_key_list<Config>(problem_)
               ? listed_span(problem_.key_blocks, tile, step, ptx::lane() % kStepKeys)
               : tile.keys.span(step, kStepKeys);
  }

  DEVICE KeyPlace locate_step(const Tile& tile, int step) const {
    const attention::KeySpan keys = span(tile, step);
    const int column = ptx::lane() % kStepKeys;
    if (has_key_list<Config>(problem_) && keys.first + column < tile.keys.begin) return {0, -1};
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
  DEVICE void attend_step(const Tile& tile, const Steps& steps, int stage, const KeyPlace& place, Rows& rows,
                          Skipper& skipper) {
    const int step = steps[0];
    __syncwarp();
    // S = Q Kᵀ
    using QShare = SwizzledTile<Config::kRows, Config::kDimQk / kSquadWarps>;
    const warp::Operand<QShare> queries{ptx::shared_address(&storage_.q) + member_ * QShare::kBytes};
    rows.multiply_keys_by([&](auto& scores) {
      keys(tile, stage).add_scores(scores, queries, place);
      if constexpr (kSquadWarps > 1) add_up_shares(scores[0]);
    });
    rows.apply_masks([&](const auto& rules) {
      if (has_key_list<Config>(problem_) && problem_.key_blocks.step_blocks > 1)
        return mask_of_blocks<Config>(rules, step);
      return rules.mask_of_step([&] { return span(tile, step); },
                                tile.keys.needs_mask(step) || steps.is_masked(), steps.is_masked());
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

  // With the rare options that takes much code, so each half of the warp takes a step.
  template <class Locate>
  DEVICE static void locate_first_steps(KeyPlace (&places)[kStages + 1], const Steps& steps, Locate locate) {
    constexpr int kAtOnce = Config::kHasRareOptions ? 2 : 1;
    const auto is_paired = [](int i) { return kAtOnce > 1 && i < kStages; };
    UNROLL
    for (int i = 0; i <= kStages; i += kAtOnce)
      places[i] = locate(is_paired(i) && ptx::lane() >= kStepKeys ? steps[i + 1] : steps[i]);
    UNROLL
    for (int i = 0; is_paired(i); i += 2) {
      const auto of_lane = [both = places[i]](int lane) {
        return KeyPlace{ptx::broadcast(both.outer, lane), ptx::broadcast(both.token, lane)};
      };
      places[i] = of_lane(ptx::lane() % kStepKeys), places[i + 1] = of_lane(ptx::lane() | kStepKeys);
    }
  }

  DEVICE void attend(Segment& segment, Segment& next_segment) {
    const Tile tile = segment.tile;
    const int first_step = segment.first_round * kWarps + squad();
    const int end_step = lesser(segment.end_round * kWarps, tile.keys.steps);
    const auto locate = [&](int step) { return step < end_step ? locate_step(tile, step) : KeyPlace{}; };
    const auto start = [&](int step, int stage, KeyPlace& place) {
      if (step < end_step) {
        place.check<Config>(problem_, segment.tile, storage_.bad_page);
        keys(tile, stage).start(place);
        if (!Config::kSkipsSoftmax) values(tile, stage).start(place);
      }
      ptx::commit_copies();
    };

    Steps steps(problem_, segment.tile, first_step, end_step);
    // places[i] is that of steps[i]: page ids are fetched a step before they are needed.
    KeyPlace places[kStages + 1];
    locate_first_steps(places, steps, locate);
    if (has_key_list<Config>(problem_) && segment.first_round == 0 && warp() == kWarps - 1)
      check_key_list(problem_, segment.tile, storage_.warps[kWarps - 1].listed);
    const Queries queries(storage_.q, warp() * kQueryRows);
    const bool has_queries = kQueryRows * kWarps == Config::kRows || warp() * kQueryRows < Config::kRows;
    if (has_queries) queries.start(problem_, tile);
    ptx::commit_copies();
    UNROLL
    for (int i = 0; i < kStages; ++i) start(steps[i], i, places[i]);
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
    while (steps[0] < end_step) {
      ptx::wait_for_copies<kStages - 1>();
      attend_step(tile, steps, stage, places[0], rows, skipper);
      steps.pop();
      UNROLL
      for (int i = 0; i < kStages; ++i) places[i] = places[i + 1];
      // Loads return in order, so after the copies this one would wait for them.
      places[kStages] = locate(steps[kStages]);
      hold_back(blocks);
      start(steps[kStages - 1], stage, places[kStages - 1]);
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
