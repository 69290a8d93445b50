// One block plans a call over a paged cache from its lengths, which the host does not know. It sorts the
// prompts by length, chooses whose keys to stage and which tiles to split, and divides the card between the
// prefill and decode kernels. A thread stands for a request, and then for a way to cut and divide.
#pragma once

#include "attention/agenda/forecast.h"
#include "attention/agenda/params.h"
#include "device/ptx/dependent_launch.cuh"
#include "device/ptx/warp.cuh"

namespace attngen::agenda {

class Planner {
 public:
  // What a job takes of each thing that is numbered through a pass.
  struct alignas(16) Takings {
    int tickets, splits, results, batches;
  };
  struct Prompt {
    int request;
    union {
      int keys;  // to be staged, for each head
      Load load;
    };
  };
  // What the rival has to do for a warp's requests, and the keys of its prompts.
  struct alignas(16) WarpLoad {
    float keys, tiles, prompt_keys;
  };
  struct Storage {
    union {
      Prompt prompts[kMostRequests];  // in the order of their arrival
      Takings takings[kMostRequests];
    };
    Load sorted[kMostRequests];
    WarpLoad of_warps[kMostRequests / 32];
    int64_t work;
    int prompt_count;
    uint32_t loss_ns, best;
  };

  DEVICE Planner(const PlannerParams& params, Storage& storage) : params_(params), storage_(storage) {}

  DEVICE void run() {
    if (threadIdx.x == 0) storage_.prompt_count = storage_.loss_ns = 0;
    __syncthreads();
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    if (params_.keeps_parts && params_.lengths.cu_seqlens_q[params_.lengths.batch] == 0)
      return plan_nothing();
    read_request();
    __syncthreads();
    if (params_.rival.teams) add_up_decoding();
    if (params_.staging.passes) choose_staged_requests(), place_staged_keys();
    NO_UNROLL
    for (int pass = params_.staging.passes; pass >= 0; --pass) plan_pass(pass);
    if (threadIdx.x == 0) *params_.split_count = splits_;
  }

 private:
  static constexpr int kDivisions = kThreads / kCuttings;

  struct Choice {
    int blocks;
    float waves;
    int teams;  // of the rival
    bool is_beside_rival;
  };

  // The short way for the many steps in which no prefix is shared.
  DEVICE void plan_nothing() const {
    *params_.agendas[0] = {};
    *params_.split_count = 0;
    if (params_.rival.teams) *params_.rival.teams = params_.rival.most_teams;
  }

  DEVICE void read_request() {
    const Rival& rival = params_.rival;
    const int request = threadIdx.x;
    WarpLoad mine{};
    if (request < params_.lengths.batch) {
      rows_ = params_.lengths.rows(request), kv_len_ = params_.lengths.keys(request);
      if (rival.teams) mine = decoding_of(request);
      if (rows_ > params_.decoded_tokens) {
        arrival_ = atomicAdd(&storage_.prompt_count, 1);
        mine.prompt_keys = params_.lengths.keys_seen(kv_len_, kv_len_ - rows_, rows_);
      }
    }
    __syncwarp();
    NO_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const auto add = [&](float& sum) { sum += __shfl_xor_sync(ptx::kAllLanes, sum, distance); };
      add(mine.keys), add(mine.tiles), add(mine.prompt_keys);
    }
    storage_.of_warps[request / 32] = mine;
  }

  DEVICE WarpLoad decoding_of(int request) const {
    const Rival& rival = params_.rival;
    const int rows = rival.lengths.rows(request), keys = rival.lengths.keys(request);
    const int shared_keys = rival.members ? rival.members[request].keys : 0;
    const float tiles = rows <= rival.decoded_tokens ? rival.tile_rows.ceiling(rows * rival.group) : 0;
    return {tiles * (rival.lengths.keys_seen(keys, keys - rows, rows) - shared_keys), tiles};
  }

  DEVICE void add_up_decoding() {
    const Rival& rival = params_.rival;
    NO_UNROLL
    for (int warp = 0; 32 * warp < params_.lengths.batch; ++warp) {
      const WarpLoad load = storage_.of_warps[warp];
      decoding_.on_one_multiprocessor += load.keys * rival.key_ns + load.tiles * rival.tile_ns;
      decoding_.of_memory += (load.keys + load.prompt_keys) * rival.memory_key_ns;
    }
  }

  DEVICE bool is_prompt() const { return arrival_ >= 0; }
  DEVICE bool has_decoding() const { return decoding_.on_one_multiprocessor > 0; }

  DEVICE Load load_for(const Worker& worker, int kv_heads) const {
    const int strip_tiles = worker.tile_tokens.ceiling(rows_), tokens = worker.tile_tokens.value;
    const auto steps = [&](int tile) {
      return worker.step_keys.ceiling(
          params_.lengths.keys_seen(kv_len_, kv_len_ - rows_ + tile * tokens, tokens));
    };
    const int first = steps(0), last = steps(strip_tiles - 1);
    return {strip_tiles * worker.packs_per_kv_head * kv_heads, greater(first, last), lesser(first, last)};
  }

  // Of one multiprocessor, for all heads. A pass over the cache itself has no decoding beside it.
  DEVICE float gain_by_staging() const {
    constexpr float kLostOverlap = .3f;
    float gain_ns = -keys_ * params_.staging.row_ns;
    NO_UNROLL
    for (int is_staged = 0; is_staged < 2; ++is_staged) {
      const Worker& worker = params_.workers[is_staged];
      const float time = worker.step_ns * load_for(worker, 1).work();
      gain_ns += is_staged ? -time
                           : time + lesser(kLostOverlap * time,
                                           roughly_divide(decoding_.on_one_multiprocessor, params_.kv_heads));
    }
    return gain_ns * params_.kv_heads;
  }

  // Requests that lose by it are staged too, if together they lose less than a pass of their own would cost.
  DEVICE void choose_staged_requests() {
    const Staging& staging = params_.staging;
    int loss_ns = 0;
    if (is_prompt()) {
      // These must be exact: a page that is not in use may not be read.
      const attention::Sequence sequence = attention::sequence_at(params_.problem, threadIdx.x);
      const int first_seen =
          attention::reach_of<attention::AnyConfig>(params_.problem, sequence.prefix()).first;
      first_key_ = clamp(first_seen, 0, sequence.kv_len), keys_ = sequence.kv_len - first_key_;
      loss_ns = clamp(-gain_by_staging(), 0.f, staging.pass_ns);
      atomicAdd(&storage_.loss_ns, loss_ns);
    }
    __syncthreads();
    is_staged_ =
        is_prompt() && keys_ <= staging.rows && (loss_ns == 0 || storage_.loss_ns + 1 < staging.pass_ns);
  }

  // The staged heads are laid end to end, and each goes to the pass in which it starts.
  DEVICE void place_staged_keys() {
    const Staging& staging = params_.staging;
    if (is_prompt()) {
      storage_.prompts[arrival_].request = threadIdx.x;
      storage_.prompts[arrival_].keys = is_staged_ ? keys_ : 0;
    }
    __syncthreads();
    int64_t all_keys = 0, keys_before = 0;
    int most_keys = 0;
    NO_UNROLL
    for (int i = 0; i < (is_staged_ ? storage_.prompt_count : 0); ++i) {
      const Prompt other = storage_.prompts[i];
      all_keys += other.keys;
      keys_before += other.request < threadIdx.x ? other.keys : 0;
      most_keys = greater(most_keys, other.keys);
    }
    pass_rows_ = staging.rows - (all_keys * params_.kv_heads <= staging.rows ? 0 : most_keys) + 1;
    first_row_ = int(lesser<int64_t>(keys_before * params_.kv_heads, kMostStagedPasses * pass_rows_));
    __syncthreads();
  }

  // Of this request's heads, those in the first `passes` that are filled.
  DEVICE int heads_within(int passes) const {
    const int rows = passes * pass_rows_ - first_row_;
    return rows > 0 ? lesser<uint32_t>(ceil_div<uint32_t>(rows, greater(keys_, 1)), params_.kv_heads) : 0;
  }

  DEVICE prefill::StagedKeys keys_of_pass(int pass) const {
    if (!is_staged_) return {0, pass == 0 ? params_.kv_heads : 0};
    const int filled_before = params_.staging.passes - pass, first = heads_within(filled_before);
    if (pass == 0) return {first, params_.kv_heads - first};
    return {first, heads_within(filled_before + 1) - first, first_key_, keys_,
            first_row_ + first * keys_ - filled_before * pass_rows_};
  }

  DEVICE void plan_pass(int pass) {
    const Worker& worker = params_.workers[pass > 0];
    const bool is_last = pass == params_.staging.passes;
    prefill::StagedKeys heads{};
    Load load{};
    if (is_prompt()) {
      heads = keys_of_pass(pass);
      if (heads.kv_heads) load = load_for(worker, heads.kv_heads);
      storage_.prompts[arrival_].request = threadIdx.x;
      storage_.prompts[arrival_].load = load;
    }
    const int jobs = __syncthreads_count(load.tiles > 0);
    Choice choice{0, 0, params_.rival.most_teams};
    Takings total{};
    if (jobs) {
      const int rank = sort(load);
      const Loads loads{storage_.sorted, jobs, storage_.work};
      choice = choose(worker, loads, is_last && has_decoding());
      const Cutting cutting(loads, choice.blocks, choice.waves, worker.most_parts, params_.keeps_parts);
      total = write_jobs(*params_.agendas[pass], worker, cutting, jobs, rank, load, heads);
    }
    if (threadIdx.x == 0) {
      *params_.agendas[pass] = {uint32_t(choice.blocks),
                                total.tickets,
                                choice.blocks,
                                jobs,
                                params_.splits + splits_,
                                params_.results + int64_t{results_} * params_.result_floats};
    }
    if (threadIdx.x == 0 && is_last && params_.rival.teams)
      *params_.rival.teams = has_decoding() ? choice.teams : 0;
    splits_ += total.splits, results_ += total.results;
  }

  // Gives this thread's place, if it has a job.
  DEVICE int sort(const Load& load) {
    int rank = 0;
    int64_t work = 0;
    NO_UNROLL
    for (int i = 0; i < (load.tiles ? storage_.prompt_count : 0); ++i) {
      const Prompt other = storage_.prompts[i];
      rank += other.load.longest > load.longest ||
              (other.load.longest == load.longest && other.request < threadIdx.x);
      work += other.load.work();
    }
    if (load.tiles) storage_.sorted[rank] = load;
    if (load.tiles && rank == 0) storage_.work = work, storage_.best = ~0u;
    __syncthreads();
    return rank;
  }

  // Division 0 gives each kernel the whole card in turn.
  DEVICE Choice choice_of(int candidate, const Worker& worker) const {
    const Rival& rival = params_.rival;
    const int division = candidate % kDivisions;
    const float waves = waves_of(candidate / kDivisions);
    if (division == 0) return {worker.blocks, waves, rival.most_teams, false};
    const int room = rival.team.quotient(rival.multiprocessors * rival.blocks_per_multiprocessor.value);
    const int teams = clamp(division * room / kDivisions, 1, rival.most_teams);
    const int left =
        rival.multiprocessors - rival.blocks_per_multiprocessor.ceiling(teams * rival.team.value);
    return {lesser(left >> worker.is_paired, worker.blocks), waves, teams, true};
  }

  // Infinite for what cannot be done.
  DEVICE float forecast(const Choice& choice, const Worker& worker, const Loads& loads,
                        bool has_rival) const {
    if (choice.is_beside_rival && !(has_rival && choice.blocks > 0)) return INFINITY;
    if (choice.waves &&
        (worker.most_parts == 1 || choice.waves * choice.blocks > params_.most_results - results_))
      return INFINITY;
    const Cutting cutting(loads, choice.blocks, choice.waves, worker.most_parts, params_.keeps_parts);
    const float prefill_ns = cutting.steps(loads) * worker.step_ns;
    if (!has_rival) return prefill_ns;
    const Rival& rival = params_.rival;
    const float decode_ns =
        decoding_.on(roughly_divide(choice.teams * rival.team.value, rival.blocks_per_multiprocessor.value));
    if (!choice.is_beside_rival) return one_after_the_other(prefill_ns, decode_ns);
    const float share = rival.is_relieved ? roughly_divide(choice.blocks, worker.blocks) : 1;
    return side_by_side(prefill_ns, cutting.longest_ticket(loads) * worker.step_ns, share, decode_ns);
  }

  // A time's lowest bits make way for the candidate's number, so of two that tie the plainer wins.
  DEVICE Choice choose(const Worker& worker, const Loads& loads, bool has_rival) {
    if (threadIdx.x < kThreads) {
      const float time = forecast(choice_of(threadIdx.x, worker), worker, loads, has_rival);
      const uint32_t best =
          __reduce_min_sync(ptx::kAllLanes, (__float_as_uint(time) & ~(kThreads - 1u)) | threadIdx.x);
      if (ptx::lane() == 0) atomicMin(&storage_.best, best);
    }
    __syncthreads();
    return choice_of(storage_.best % kThreads, worker);
  }

  // Gives what all jobs take together.
  DEVICE Takings write_jobs(Agenda& agenda, const Worker& worker, const Cutting& cutting, int jobs, int rank,
                            const Load& load, prefill::StagedKeys heads) {
    const int request = threadIdx.x, parts = cutting.parts(load);
    const int whole_tiles = parts > 1 || params_.keeps_parts ? cutting.whole_tiles(rank) : load.tiles;
    const int splits = load.tiles - whole_tiles;
    const Takings mine{whole_tiles + splits * parts, splits, splits * parts,
                       heads.kv_heads * ceil_div(heads.keys, prefill::kStagedKeys)};
    if (load.tiles) storage_.takings[rank] = mine;
    __syncthreads();
    Takings total{}, before{};
    NO_UNROLL
    for (int i = 0; i < jobs; ++i) {
      if (i == rank) before = total;
      const Takings other = storage_.takings[i];
      total = {total.tickets + other.tickets, total.splits + other.splits, total.results + other.results,
               total.batches + other.batches};
    }
    __syncthreads();
    if (!load.tiles) return total;
    const prefill::Strips strips{
        (request * params_.kv_heads + heads.first_kv_head) * worker.packs_per_kv_head,
        heads.kv_heads * worker.packs_per_kv_head, worker.tile_tokens.ceiling(rows_)};
    heads.first_batch = before.batches, heads.end_batch = before.batches + mine.batches;
    agenda.job(rank) = {before.tickets, before.tickets + mine.tickets,
                        strips,         whole_tiles,
                        parts,          before.splits,
                        before.results, request,
                        heads};
    return total;
  }

  const PlannerParams& params_;
  Storage& storage_;

  int rows_ = 0, kv_len_ = 0;
  int arrival_ = -1;  // among the prompts
  DecodeTime decoding_{};
  bool is_staged_ = false;
  int first_key_ = 0, keys_ = 0;  // that its queries see
  int first_row_ = 0;             // of its first head, counted through all passes
  int pass_rows_ = 0;             // within which a pass's heads start
  int splits_ = 0, results_ = 0;  // of the passes that are planned
};

}  // namespace attngen::agenda
