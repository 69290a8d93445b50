#include "attention/agenda/launch.h"

#include "attention/agenda/rates.h"
#include "attention/agenda/staging.h"
#include "attention/slices.h"
#include "host/driver.h"

namespace attngen::agenda {
namespace {

constexpr size_t kMostWorkspaceBytes = 256'000'000;
constexpr int kMostResultWaves = 4;

Target for_any_backend(Target target) {
  target.backend = Backend::any;
  return target;
}

Worker worker_of(const Problem& problem, const prefill::Launch& launch) {
  const prefill::Tiles& tiles = prefill::tiles_of(launch.kernel());
  const prefill::Schedule& schedule = launch.schedule();
  // Parts are not combined in slices.
  const int slices = ceil_div<int>(problem.head_dim.v, tiles.dim_v);
  return {schedule.tile_tokens,
          Divisor::of(tiles.keys),
          schedule.packs_per_kv_head.value,
          launch.most_blocks(),
          slices > 1 ? 1 : launch.most_parts(),
          slices * prefill_step_ns(problem, tiles),
          tiles.is_paired};
}

}  // namespace

bool Launch::is_possible(const Problem& problem, const prefill::Launch& direct, const Target& target) {
  constexpr int64_t kMostTickets = 1 << 30;  // even if bad offsets give each request all tokens
  return problem.page_table.data && !problem.batch_invariant && 0 < problem.batch &&
         problem.batch <= kMostRequests && direct.kernel().backend != Backend::blackwell &&
         direct.most_tiles() * (problem.cu_seqlens_q ? problem.batch : 1) < kMostTickets &&
         find_kernel({}, for_any_backend(target));
}

Launch::Launch(const Problem& problem, const prefill::Launch& direct,
               const std::optional<prefill::Launch>& staged, const Target& target,
               attention::WorkspaceLayout& layout, int kept_tiles)
    : kernel_(require_kernel({}, for_any_backend(target))),
      direct_(direct),
      staged_(staged),
      keeps_parts_(kept_tiles > 0),
      agenda_bytes_(round_up<size_t>(sizeof(Agenda) + problem.batch * sizeof(prefill::Job), 128)) {
  layout.reserve(agendas_, agenda_bytes_ * (staged ? 1 + kMostStagedPasses : 1));
  layout.reserve(split_count_);
  layout.reserve(teams_);
  const size_t carried = greater(direct.most_carried_floats(), staged ? staged->most_carried_floats() : 0);
  layout.reserve(carried_, carried);
  constexpr float kShortestRelievedNs = 20'000;
  const float all_requests = float(problem.q_tokens) / problem.max_seqlen_q;
  relieves_the_rival_ =
      !keeps_parts_ && direct.schedule().decoded_tokens && can_share_the_card() &&
      all_requests * longest_request_ns(problem, pair_ns(problem, direct.kernel()), target) >
          kShortestRelievedNs;
  layout.reserve(late_carried_, relieves_the_rival_ ? carried : 0);
  reserve_results(layout, kept_tiles);
  if (staged) reserve_staging(problem, target, layout);
}

void Launch::reserve_results(attention::WorkspaceLayout& layout, int kept_tiles) {
  const auto make_room_for = [&](const prefill::Launch& launch) {
    if (launch.most_parts() == 1 && !keeps_parts_) return;
    const prefill::Tiles& tiles = prefill::tiles_of(launch.kernel());
    result_rows_ = greater(result_rows_, tiles.rows),
    result_channels_ = greater(result_channels_, tiles.dim_v);
    const int waves = staged_ ? kMostResultWaves : kMostWaves;
    if (launch.most_parts() > 1) most_results_ = greater(most_results_, waves * launch.most_blocks());
  };
  make_room_for(direct_);
  if (staged_) make_room_for(*staged_);
  all_results_ = most_results_ + kept_tiles;
  layout.reserve(splits_, all_results_);
  layout.reserve(results_,
                 size_t(all_results_) * prefill::part_result_floats(result_rows_, result_channels_));
}

// An empty pass costs two launches, so only widening is worth more than one. There are then as many as the
// longest possible request needs.
void Launch::reserve_staging(const Problem& problem, const Target& target,
                             attention::WorkspaceLayout& layout) {
  constexpr size_t kSlackBytes = 256;
  constexpr float kDirectPassNs = 40'000;
  const int k_bytes = staged_bytes(problem, problem.head_dim.qk),
            v_bytes = staged_bytes(problem, problem.head_dim.v);
  const int64_t request_rows = int64_t{most_keys_in_use(problem)} * problem.kv_heads;
  const int prompts = problem.cu_seqlens_q
                          ? lesser(problem.batch, problem.q_tokens / (direct_.schedule().decoded_tokens + 1))
                          : problem.batch;
  const size_t room = kMostWorkspaceBytes - lesser(layout.bytes() + kSlackBytes, kMostWorkspaceBytes);
  staging_.rows = clamp<int64_t>(room / (k_bytes + v_bytes), 1, request_rows * prompts);
  const int64_t sure_rows = request_rows * (problem.cu_seqlens_q ? 1 : problem.batch);
  staging_.passes = problem.kv_dtype == KvDtype::same
                        ? 1
                        : lesser<int64_t>(ceil_div<int64_t>(sure_rows, staging_.rows), kMostStagedPasses);
  staging_.takes_all = !keeps_parts_ && can_stage_all(problem, staging_.rows);
  staging_.row_ns = staging_row_ns(problem);
  staging_.pass_ns = kDirectPassNs * target.multiprocessors;
  layout.reserve(staged_k_, size_t(staging_.rows) * k_bytes);
  layout.reserve(staged_v_, size_t(staging_.rows) * v_bytes);
}

Rival Launch::rival_of(const decode::Launch& rival, const Problem& problem, const shared::Member* members,
                       const Call& call) const {
  const decode::Tiles& tiles = decode::tiles_of(rival.kernel());
  const decode::Schedule& schedule = rival.schedule();
  return {teams_.in(call),
          Lengths::of(problem),
          members,
          schedule.decoded_tokens,
          schedule.group.value,
          schedule.tile_rows,
          schedule.team,
          Divisor::of(tiles.blocks_per_sm),
          schedule.team_count,
          call.target.multiprocessors,
          problem.kv_heads * decode_key_ns(problem, tiles),
          problem.kv_heads * decode_tile_ns(tiles),
          problem.kv_heads * stored_bytes(problem) / kMemoryBytesPerNs,
          relieves_the_rival_};
}

const int* Launch::plan(const Problem& problem, const decode::Launch* rival, const shared::Member* members,
                        const Call& call) const {
  PlannerParams params{};
  for (int pass = 0; pass <= staging_.passes; ++pass) params.agendas[pass] = agenda_of(pass, call);
  params.workers[0] = worker_of(problem, direct_);
  if (staged_) params.workers[1] = worker_of(problem, *staged_);
  params.staging = staging_;
  params.decoded_tokens = direct_.schedule().decoded_tokens;
  params.keeps_parts = keeps_parts_;
  params.split_count = split_count_.in(call);
  params.splits = splits_.in(call);
  params.results = results_.in(call);
  params.most_results = most_results_;
  params.result_floats = prefill::part_result_floats(result_rows_, result_channels_);
  params.lengths = Lengths::of(problem);
  params.kv_heads = problem.kv_heads;
  if (rival) params.rival = rival_of(*rival, problem, members, call);
  params.problem = problem;
  driver::launch(kernel_,
                 {1, greater(round_up(problem.batch, 32), kThreads), 0, "", /*overlaps_previous=*/true},
                 &params, call);
  return params.rival.teams;
}

void Launch::attend(const Problem& problem, const Call& call) const {
  const int width = direct_.kernel().tiles.dim_v;
  for (int slice = 0; !staging_.takes_all && slice * width < problem.head_dim.v; ++slice) {
    direct_.follow({agenda_of(0, call), carried_.in(call), keeps_parts_, /*is_late=*/keeps_parts_, slice},
                   attention::slice_of(problem, slice * width, width), call);
  }
  if (staged_) run_staged_passes(problem, call);
}

Agenda* Launch::agenda_of(int pass, const Call& call) const {
  return reinterpret_cast<Agenda*>(agendas_.in(call) + pass * agenda_bytes_);
}

Problem Launch::staged_problem(const Problem& problem, const Call& call) const {
  Problem unpaged = over_staged_keys(problem);
  unpaged.k = {staged_k_.in(call), 0, staged_bytes(problem, problem.head_dim.qk), 0};
  unpaged.v = {staged_v_.in(call), 0, staged_bytes(problem, problem.head_dim.v), 0};
  unpaged.kv_tokens = staging_.rows;
  return unpaged;
}

void Launch::run_staged_passes(const Problem& problem, const Call& call) const {
  const Problem unpaged = staged_problem(problem, call);
  const auto chunks = [](const Rows& rows) { return Divisor::of(rows.token_stride / 16); };
  StageParams params{nullptr, unpaged.k, unpaged.v, chunks(unpaged.k), chunks(unpaged.v), problem};
  const unsigned blocks = call.target.multiprocessors * kBlocksPerSm;
  for (int pass = 1; pass <= staging_.passes; ++pass) {
    params.agenda = agenda_of(pass, call);
    driver::launch(kernel_, {blocks, kThreads, 0, "_stage", /*overlaps_previous=*/true}, &params, call);
    staged_->follow({params.agenda, carried_.in(call), keeps_parts_, /*is_late=*/false}, unpaged, call);
  }
}

void Launch::relieve_the_rival(const Problem& problem, const Call& call) const {
  if (!relieves_the_rival_) return;
  const prefill::Following late{agenda_of(staging_.passes, call), late_carried_.in(call), keeps_parts_,
                                /*is_late=*/true};
  staged_ ? staged_->follow(late, staged_problem(problem, call), call) : direct_.follow(late, problem, call);
}

void Launch::combine(const Problem& problem, const shared::Joining& joining, const Call& call) const {
  if (all_results_ == 0) return;
  const int row_threads = result_channels_ / 8,
            blocks_per_tile = ceil_div(result_rows_ * row_threads, kThreads);
  const CombineParams params{split_count_.in(call),        splits_.in(call), Divisor::of(row_threads),
                             Divisor::of(blocks_per_tile), joining,          problem};
  const unsigned blocks = lesser(all_results_ * blocks_per_tile, call.target.multiprocessors * kBlocksPerSm);
  driver::launch(kernel_, {blocks, kThreads, 0, "_combine", /*overlaps_previous=*/true}, &params, call);
}

}  // namespace attngen::agenda
