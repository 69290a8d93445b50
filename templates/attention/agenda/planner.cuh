// One block plans a call over a paged cache from its lengths, which the host does not know. It sorts the
// prompts by length, chooses whose keys to stage and which tiles to split, and divides the card between the
// prefill and decode kernels. A thread stands for a request, and then for a way to cut and divide.
#pragma once

#include "attention/agenda/choices.h"
#include "attention/agenda/placement.cuh"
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
    Load load;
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
    Placement::Storage of_placement;
    int64_t work;
    int prompt_count;
    uint32_t best;
  };

  DEVICE Planner(const PlannerParams& params, Storage& storage)
      : params_(params), storage_(storage), placement_(params) {}

  DEVICE void run() {
    if (threadIdx.x == 0)
      storage_.prompt_count = storage_.of_placement.gain_ns = storage_.of_placement.loss_ns = 0;
    __syncthreads();
    // A prefill kernel reads its inputs at once. The one for kept parts is not launched next.
    if (params_.keeps_parts) ptx::let_next_kernel_start();
    ptx::follow_previous_kernel();
    if (params_.keeps_parts && params_.lengths.cu_seqlens_q[params_.lengths.batch] == 0)
      return plan_nothing();
    read_request();
    __syncthreads();
    if (params_.rival.teams) add_up_decoding();
    if (params_.staging.passes)
      placement_.settle(storage_.of_placement, request_, arrival_, storage_.prompt_count, decoding_);
    NO_UNROLL
    for (int pass = params_.staging.passes; pass >= 0; --pass) plan_pass(pass);
    if (threadIdx.x == 0) *params_.split_count = splits_;
  }

 private:
  // The short way for the many steps in which no prefix is shared.
  DEVICE void plan_nothing() const {
    *params_.agendas[0] = {};
    *params_.split_count = 0;
  }

  DEVICE void read_request() {
    const Rival& rival = params_.rival;
    const int request = threadIdx.x;
    WarpLoad mine{};
    if (request < params_.lengths.batch) {
      request_ = params_.lengths.request(request);
      if (rival.teams) mine = decoding_of(request);
      if (request_.rows > params_.decoded_tokens) {
        arrival_ = atomicAdd(&storage_.prompt_count, 1);
        mine.prompt_keys = params_.lengths.keys_seen(request_, 0, request_.rows);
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
    const Request own = rival.lengths.request(request);
    const int shared_keys = rival.members ? rival.members[request].keys : 0;
    const float tiles =
        own.rows <= rival.decoded_tokens ? rival.tile_rows.ceiling(own.rows * rival.group) : 0;
    return {tiles * (rival.lengths.keys_seen(own, 0, own.rows) - shared_keys), tiles};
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

  DEVICE void plan_pass(int pass) {
    const Worker& worker = params_.workers[pass > 0];
    const bool is_last = pass == params_.staging.passes;
    prefill::StagedKeys heads{};
    Load load{};
    if (is_prompt()) {
      heads = placement_.keys_of_pass(pass);
      if (heads.kv_heads) load = worker.load_of(request_, heads.kv_heads, params_.lengths);
      storage_.prompts[arrival_].request = threadIdx.x;
      storage_.prompts[arrival_].load = load;
    }
    const int jobs = __syncthreads_count(load.tiles > 0);
    Choice choice{0, 0, params_.rival.most_teams};
    Takings total{};
    if (jobs) {
      const int rank = sort(load);
      const Loads loads{storage_.sorted, jobs, storage_.work};
      choice = choose(worker, loads, is_last);
      const Cutting cutting(loads, choice.blocks, choice.waves, worker.most_parts, params_.keeps_parts);
      total = write_jobs(*params_.agendas[pass], worker, cutting, jobs, rank, load, heads);
    }
    if (threadIdx.x == 0) {
      const uint32_t dealt = params_.keeps_parts ? 0 : choice.blocks;  // a late launch draws all its tickets
      *params_.agendas[pass] = {{dealt, dealt},
                                total.tickets,
                                choice.blocks,
                                jobs,
                                params_.splits + splits_,
                                params_.results + int64_t{results_} * params_.result_floats};
    }
    if (threadIdx.x == 0 && is_last && params_.rival.teams)
      *params_.rival.teams = decoding_.exists() ? choice.teams : 0;
    splits_ += total.splits, results_ += total.results;
  }

  // Gives this thread's place, if it has a job.
  DEVICE int sort(const Load& load) {
    int rank = 0;
    int64_t work = 0;
#pragma unroll 4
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

  // A time's lowest bits make way for the candidate's number, so of two that tie the plainer wins.
  DEVICE Choice choose(const Worker& worker, const Loads& loads, bool is_last) {
    const Choices choices{params_, worker, loads, is_last ? decoding_ : DecodeTime{},
                          params_.most_results - results_};
    if (threadIdx.x < kThreads) {
      const float time = choices.forecast(choices[threadIdx.x]);
      const uint32_t best =
          __reduce_min_sync(ptx::kAllLanes, (__float_as_uint(time) & ~(kThreads - 1u)) | threadIdx.x);
      if (ptx::lane() == 0) atomicMin(&storage_.best, best);
    }
    __syncthreads();
    return choices[storage_.best % kThreads];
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
#pragma unroll 4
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
        heads.kv_heads * worker.packs_per_kv_head, worker.tile_tokens.ceiling(request_.rows)};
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

  Request request_{};
  int arrival_ = -1;  // among the prompts
  DecodeTime decoding_{};
  Placement placement_;
  int splits_ = 0, results_ = 0;  // of the passes that are planned
};

}  // namespace attngen::agenda
