#include <climits>

#include "generated/keys.h"
#include "host/driver.h"
#include "host/entry.h"
#include "linear/checks.h"
#include "linear/chunks/params.h"
#include "linear/step/params.h"

namespace attngen::linear {
namespace {

constexpr int kRowsPerClearer = 64, kMostClearers = 128;
constexpr int kFewestRelayedTokens = 8 * kChunkTokens;  // that repay the copy of their state

const Kernel& step_kernel(Target target) {
  target.backend = Backend::any;
  return linear_step::require_kernel({}, target);
}

const Kernel& chunk_kernel(const Problem& problem, const Target& target) {
  Key key{};
  key.dtype = problem.dtype == Real::fp16 ? Dtype::fp16 : Dtype::bf16;
  key.mixer = problem.mixer;
  key.key_dim = problem.key_dim <= 128 ? 128 : 256;
  require(key.key_dim == 128 || key.mixer == Mixer::mamba2,
          "key_dim must be at most 128 for the delta rule's prompts, got ", problem.key_dim, kLimit);
  return require_kernel(key, target);
}

// With no more tokens than requests, a ragged batch has a long request only beside as many empty ones, which
// is too rare to launch the chunked kernel for.
bool only_decodes(const Problem& problem) {
  const Batch& batch = problem.batch;
  const bool has_single_tokens = batch.offsets.data ? batch.tokens <= batch.requests : batch.tokens == 1;
  const bool is_stepped = batch.draft_slots.data || (has_single_tokens && !problem.is_batch_invariant);
  return is_stepped && !batch.checkpoints && !problem.replay.log.data &&
         problem.key_dim <= step::kDecodeChannels;
}

// The longest request that is taken a token at a time. The two kernels round differently, so under batch
// invariance the last piece of a prompt is chunked however short it is.
int longest_stepped(const Problem& problem) {
  if (problem.batch.draft_slots.data || problem.replay.log.data || only_decodes(problem)) return INT_MAX;
  return problem.is_batch_invariant ? 0 : step::kStagedTokens;
}

// The launches of one call, and how they share the workspace.
class Launches {
 public:
  Launches(const Problem& problem, const Target& target)
      : problem_(problem), step_(step_kernel(target)), multiprocessors_(target.multiprocessors) {
    if (problem.batch.tokens <= longest_stepped(problem) || !problem.batch.requests) return;
    chunks_ = &chunk_kernel(problem, target);
    const int most_chunks = (problem.batch.tokens - 1) / kChunkTokens + 1;
    if (problem.is_batch_invariant) return;
    const int rows = tiles_of(*chunks_).rows;
    const auto room_for = [&](int block_rows) {
      return multiprocessors_ / (problem.heads * ceil_div(problem.value_dim, block_rows));
    };
    const int64_t batches = is_ragged() ? 1 : problem.batch.requests;
    if (problem.mixer == Mixer::gdn && rows > kSheetRows && room_for(kSheetRows) == 2) {
      // Beside much other work the card is full without a relay.
      const int tokens = problem.batch.tokens, least = greater(tokens - tokens / 4, kFewestRelayedTokens);
      if (batches == 1 && tokens >= least) least_relayed_ = least;
    } else if (pieces_for(most_chunks, most_chunks * batches, room_for(rows)) > 1) {
      slots_ = room_for(rows);
    }
  }

  Plan plan() const {
    Plan plan = single_launch(step_, true, workspace_bytes());
    if (chunks_) plan.add(*chunks_);
    return plan;
  }

  void run(const Call& call) const {
    call.require_workspace(workspace_bytes());
    const step::Params stepping = step_params(call);
    const unsigned serving = unsigned(problem_.batch.requests) * problem_.heads * stepping.row_blocks.value;
    const unsigned blocks = stepping.planners + stepping.clearers + serving;
    const bool decodes = only_decodes(problem_);
    const int threads = decodes ? step::kDecodeThreads : step::kThreads;
    const bool is_single = !is_ragged() && !problem_.batch.draft_slots.data;
    const char* const entry_point = !decodes ? "" : is_single ? "_decode" : "_decode_any";
    driver::launch(step_, {blocks, threads, 0, entry_point, /*overlaps_previous=*/true}, &stepping, call);
    if (!chunks_) return;

    chunks::Params params{{}, {}, {}, {}, problem_, stepping.pieces, stepping.heads, {}, {}, false};
    if (tiles_of(*chunks_).uses_tma) {
      const int key_heads = problem_.heads / problem_.group.value;
      params.q = tensor_map(problem_.q, key_heads, problem_.key_dim);
      params.k = tensor_map(problem_.k, key_heads, problem_.key_dim);
      params.v = tensor_map(problem_.v, problem_.heads, problem_.value_dim);
      params.out = tensor_map(problem_.out, problem_.heads, problem_.value_dim);
    }
    if (slots_) {
      run_chunks(params, /*summarises=*/true, call);
      const unsigned chaining = problem_.heads * (problem_.value_dim / step::kChainRows);
      driver::launch(step_, {chaining, step::kChainThreads, 0, "_chain", /*overlaps_previous=*/true},
                     &stepping, call);
    }
    run_chunks(params, /*summarises=*/false, call);
  }

 private:
  bool is_ragged() const { return problem_.batch.offsets.data; }
  bool subtracts() const { return problem_.mixer != Mixer::mamba2; }
  // Bad offsets can make any number of requests long enough for a relay.
  int most_pieces() const { return problem_.batch.requests * (least_relayed_ ? 2 : 1) + slots_; }

  size_t end_bytes() const { return sizeof(float) * problem_.value_dim * problem_.key_dim; }
  size_t map_bytes() const { return sizeof(float) * (subtracts() ? problem_.key_dim * problem_.key_dim : 1); }
  size_t all_end_bytes() const { return size_t(least_relayed_ ? 1 : slots_) * problem_.heads * end_bytes(); }
  size_t summary_bytes() const { return all_end_bytes() + size_t(slots_) * problem_.heads * map_bytes(); }
  size_t workspace_bytes() const {
    return chunks_ ? summary_bytes() + sizeof(Pieces::Counts) + sizeof(Piece) * (most_pieces() + slots_) : 0;
  }

  Pieces pieces_in(char* workspace) const {
    const auto pool = [&](char* data, int64_t bytes) {
      return Reals{data, {problem_.heads * bytes, bytes, int64_t{4} * problem_.key_dim, 4}, Real::fp32};
    };
    auto* const counts = reinterpret_cast<Pieces::Counts*>(workspace + summary_bytes());
    auto* const all = reinterpret_cast<Piece*>(counts + 1);
    return {counts,
            all,
            all + most_pieces(),
            pool(workspace, end_bytes()),
            pool(workspace + all_end_bytes(), map_bytes()),
            slots_,
            least_relayed_};
  }

  step::Params step_params(const Call& call) const {
    const Batch& batch = problem_.batch;
    step::Params params{};
    params.problem = problem_;
    if (chunks_) params.pieces = pieces_in(static_cast<char*>(call.workspace));
    params.alarm = call.alarm;
    params.longest = longest_stepped(problem_);
    params.planners = chunks_ ? 1 : 0;
    params.clearers = batch.clears_out ? lesser(batch.tokens / kRowsPerClearer + 1, kMostClearers) : 0;
    params.heads = Divisor::of(problem_.heads);
    const int rows =
        only_decodes(problem_) ? step::kWarps * step::kDecodeRows : step::rows_at_once(problem_.key_dim);
    // All rows share a log's keys, so one block must take them all.
    params.row_blocks = Divisor::of(problem_.replay.log.data ? 1 : ceil_div(problem_.value_dim, rows));
    return params;
  }

  TensorMap tensor_map(const Rows& rows, int heads, int channels) const {
    const Batch& batch = problem_.batch;
    return driver::tensor_map(
        {rows.data,
         4,
         {uint64_t(channels), uint64_t(heads), uint64_t(batch.tokens),
          uint64_t(is_ragged() ? 1 : batch.requests)},
         {uint64_t(rows.head_stride), uint64_t(rows.token_stride), uint64_t(rows.outer_stride)},
         {64, 1, kChunkTokens, 1}});
  }

  void run_chunks(chunks::Params& params, bool summarises, const Call& call) const {
    params.summarises = summarises;
    const int map_rows = summarises && subtracts() ? problem_.key_dim : 0;
    const int sheets = ceil_div(problem_.value_dim, kSheetRows) + ceil_div(map_rows, kSheetRows);
    params.sheets = Divisor::of(sheets), params.sheet_pairs = Divisor::of(ceil_div(sheets, 2));
    const Tiles& tiles = tiles_of(*chunks_);
    const int most_work = most_pieces() * problem_.heads * sheets;
    const unsigned blocks = lesser(most_work, multiprocessors_ * tiles.blocks_per_sm);
    // The pieces of a relay run different code, and two neighbouring multiprocessors are a third slower if
    // theirs differs. Only an empty card gives them neighbouring blocks.
    const bool overlaps_previous = !least_relayed_;
    driver::launch(*chunks_, {blocks, tiles.threads, tiles.shared_bytes, "", overlaps_previous}, &params,
                   call);
  }

  const Problem& problem_;
  const Kernel& step_;
  const Kernel* chunks_ = nullptr;
  int multiprocessors_, slots_ = 0, least_relayed_ = 0;
};

bool has_work(const Problem& problem) {
  return problem.heads && problem.value_dim && (problem.batch.requests || problem.batch.clears_out);
}

Plan plan(const Problem& problem, const Target& target) {
  return has_work(problem) ? Launches(problem, target).plan() : Plan{};
}

void run(const Problem& problem, const Call& call) {
  if (has_work(problem)) Launches(problem, call.target).run(call);
}

}  // namespace
}  // namespace attngen::linear

ATTNGEN_ENTRIES(delta_rule, linear::check_delta_rule, linear::plan, linear::run)
ATTNGEN_ENTRIES(mamba2, linear::check_mamba2, linear::plan, linear::run)
ATTNGEN_ENTRIES(settle_replay, linear::check_settle_replay, linear::plan, linear::run)
