// Turns the claims into groups that this call can use, and gathers their queries. A block stands for a
// request. Every block works out all groups, with a thread for each request, and so none waits for another.
#pragma once

#include <climits>

#include "attention/decode/schedule.h"
#include "attention/shared/params.h"
#include "device/ptx/dependent_launch.cuh"

namespace attngen::shared {

class Gatherer {
 public:
  struct Group {
    int leader, tokens, saved_keys;
  };
  struct Storage {
    int leader_of_claim[kMostRequests];
    int keys[kMostRequests], tokens[kMostRequests], members[kMostRequests];  // by leader
    Group groups[kMostRequests / 2];
    int group_count;
    // Of the block's request:
    attention::Sequence sequence;
    int leader;  // -1 if it has none
    int tokens_ahead_in_group, tokens_ahead_of_group, tokens_up_to_request;
    bool is_group_taken;
  };

  DEVICE Gatherer(const GatherParams& params, Storage& storage)
      : params_(params), problem_(params.problem), storage_(storage) {}

  DEVICE void run() {
    ptx::let_next_kernel_start();
    storage_.leader_of_claim[threadIdx.x] = INT_MAX;
    storage_.tokens[threadIdx.x] = storage_.members[threadIdx.x] = 0;
    if (threadIdx.x == 0) {
      storage_.group_count = storage_.is_group_taken = 0;
      storage_.tokens_ahead_in_group = storage_.tokens_up_to_request = 0;
    }
    __syncthreads();
    ptx::wait_for_previous_kernel();
    if (form_groups()) take_groups();

    const int request = blockIdx.x;
    const bool is_taken = storage_.is_group_taken;
    const int keys = is_taken ? storage_.keys[storage_.leader] / decode::kStepKeys * decode::kStepKeys : 0;
    const int first_token = is_taken ? storage_.tokens_ahead_of_group + storage_.tokens_ahead_in_group : 0;
    const bool is_member = is_taken && has_the_leaders_pages(keys);
    if (is_taken) gather_queries(first_token, is_member);
    if (threadIdx.x != 0) return;
    params_.members[request] = {is_member ? keys : 0, first_token};
    params_.kv_lens[request] = is_taken && storage_.leader == request ? keys : 0;
    params_.cu_seqlens_q[request + 1] = storage_.tokens_up_to_request;
    if (request == 0) params_.cu_seqlens_q[0] = 0;
  }

 private:
  // It must be the decode kernel's, and all its queries must see all those keys.
  DEVICE bool can_share(const attention::Sequence& sequence, int keys) const {
    return sequence.q_len == sequence.q_rows && 0 < sequence.q_len &&
           sequence.q_len <= params_.decoded_tokens && keys <= sequence.prefix() &&
           sequence.kv_len - 1 <= problem_.window_left;
  }

  // False if nothing is claimed.
  DEVICE bool form_groups() {
    const int request = threadIdx.x;
    const Claim claim = request < problem_.batch ? Claim::of(problem_.shared_prefixes, request) : Claim{-1};
    if (!__syncthreads_or(claim.is_made(problem_.batch))) return false;
    const attention::Sequence sequence =
        attention::sequence_at(problem_, lesser(request, problem_.batch - 1));
    const bool is_able = claim.is_made(problem_.batch) && can_share(sequence, claim.keys);
    if (is_able) atomicMin(&storage_.leader_of_claim[claim.group], request);
    storage_.keys[request] = claim.keys;
    __syncthreads();

    int leader = is_able ? storage_.leader_of_claim[claim.group] : -1;
    if (is_able && storage_.keys[leader] != claim.keys) leader = -1;
    if (leader >= 0)
      atomicAdd(&storage_.tokens[leader], sequence.q_len), atomicAdd(&storage_.members[leader], 1);
    if (request == blockIdx.x) storage_.sequence = sequence, storage_.leader = leader;
    __syncthreads();

    if (leader >= 0 && leader == storage_.leader && request < blockIdx.x)
      atomicAdd(&storage_.tokens_ahead_in_group, sequence.q_len);
    if (const int others = storage_.members[request] - 1; others > 0) {
      const int saved_keys = int(lesser<int64_t>(int64_t{others} * claim.keys, params_.fewest_saved_keys));
      storage_.groups[atomicAdd(&storage_.group_count, 1)] = {request, storage_.tokens[request], saved_keys};
    }
    __syncthreads();
    return true;
  }

  // Groups are taken in the order of their leaders, for as long as the workspace has room.
  DEVICE void take_groups() {
    if (threadIdx.x < storage_.group_count) {
      const Group mine = storage_.groups[threadIdx.x];
      int64_t tokens = 0, tiles = 0, saved_keys = 0;
      NO_UNROLL
      for (int i = 0; i < storage_.group_count; ++i) {
        const Group other = storage_.groups[i];
        saved_keys += other.saved_keys;
        if (other.leader <= mine.leader)
          tokens += other.tokens, tiles += params_.tile_tokens.ceiling(other.tokens);
      }
      const bool is_taken = saved_keys >= params_.fewest_saved_keys && tokens <= params_.most_tokens &&
                            tiles <= params_.most_strip_tiles;
      if (is_taken && mine.leader <= blockIdx.x) atomicMax(&storage_.tokens_up_to_request, int(tokens));
      if (is_taken && mine.leader == storage_.leader)
        storage_.is_group_taken = true, storage_.tokens_ahead_of_group = int(tokens) - mine.tokens;
    }
    __syncthreads();
  }

  // A request with a bad page is attended alone, and so reported under its own number.
  DEVICE bool has_the_leaders_pages(int keys) const {
    const int pages = problem_.page_size.ceiling(keys), leader = storage_.leader;
    bool differs = false;
#pragma unroll 4
    for (int column = threadIdx.x; column < pages; column += blockDim.x) {
      const int page = problem_.page_table.at(blockIdx.x, column);
      differs |= (page != problem_.page_table.at(leader, column)) | (uint32_t(page) >= problem_.page_limit);
    }
    return !__syncthreads_or(differs);
  }

  DEVICE void gather_queries(int first_token, bool is_member) const {
    const attention::Sequence sequence = storage_.sequence;
    const int token_chunks = problem_.heads * params_.row_chunks.value;
    uint4* const gathered = reinterpret_cast<uint4*>(params_.q) + int64_t{first_token} * token_chunks;
    NO_UNROLL
    for (int chunk = threadIdx.x; chunk < sequence.q_len * token_chunks; chunk += blockDim.x) {
      const uint32_t row = params_.row_chunks.quotient(chunk);
      const char* source =
          problem_.q.at(sequence.index, sequence.q_first + row / problem_.heads, row % problem_.heads);
      gathered[chunk] = reinterpret_cast<const uint4*>(source)[params_.row_chunks.remainder(chunk)];
    }
    NO_UNROLL
    for (int token = threadIdx.x; token < sequence.q_len; token += blockDim.x)
      params_.origins[first_token + token] = {is_member ? sequence.index : -1, sequence.q_first + token};
  }

  const GatherParams& params_;
  const attention::Problem& problem_;
  Storage& storage_;
};

}  // namespace attngen::shared
