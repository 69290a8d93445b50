// Which of a request's heads are staged, in which pass, and in which rows. Each of the planner's threads has
// one.
#pragma once

#include "attention/agenda/params.h"

namespace attngen::agenda {

class Placement {
 public:
  struct Claim {
    int request, keys;  // for each head
  };
  struct Storage {
    Claim claims[kMostRequests];
    uint32_t gain_ns, loss_ns;  // of all requests. They start at 0
  };

  // Nothing is staged until it is settled.
  DEVICE explicit Placement(const PlannerParams& params) : params_(params), staging_(params.staging) {}

  // The whole block calls this. `arrival` is the request's place among the `prompts`, or -1.
  DEVICE void settle(Storage& storage, Request request, int arrival, int prompts, DecodeTime decoding) {
    int loss_ns = 0;
    const bool may_be_staged = arrival >= 0 && find_keys_in_use();
    if (params_.problem.key_ranges.data) take_in_key_ranges(storage.claims, arrival, prompts);
    if (may_be_staged) {
      const float gain = clamp(gain_ns(request, decoding), -staging_.pass_ns, staging_.pass_ns);
      loss_ns = greater(-gain, 0.f);
      atomicAdd(loss_ns ? &storage.loss_ns : &storage.gain_ns, uint32_t(fabsf(gain)));
    }
    __syncthreads();
    // All requests go one way, unless a pass for each kind would cost less than either kind then loses.
    const bool is_divided = lesser(storage.gain_ns, storage.loss_ns) + 1 >= staging_.pass_ns;
    is_staged_ = may_be_staged && keys_ <= staging_.rows &&
                 (staging_.takes_all || (is_divided ? loss_ns == 0 : storage.gain_ns >= storage.loss_ns));
    if (arrival >= 0) storage.claims[arrival] = {int(threadIdx.x), is_staged_ ? keys_ : 0};
    __syncthreads();
    if (is_staged_) find_rows(storage.claims, prompts);
  }

  DEVICE prefill::StagedKeys keys_of_pass(int pass) const {
    if (!is_staged_) return {0, pass == 0 ? params_.kv_heads : 0};
    const int filled_before = staging_.passes - pass, first = heads_within(filled_before);
    if (pass == 0) return {first, params_.kv_heads - first};
    return {first, heads_within(filled_before + 1) - first, first_key_, keys_,
            first_row_ + first * keys_ - filled_before * pass_rows_};
  }

 private:
  // These must be exact: a page that is not in use may not be read. False for a tree of drafts, which the
  // kernel over staged keys would take for a prompt.
  DEVICE bool find_keys_in_use() {
    const attention::Sequence sequence = attention::sequence_at(params_.problem, threadIdx.x);
    const int first_seen =
        attention::reach_of<attention::AnyConfig>(params_.problem, sequence.prefix()).first;
    first_key_ = clamp(first_seen, 0, sequence.kv_len);
    keys_ = sequence.kv_len - first_key_;
    return !attention::is_tree(params_.problem, sequence);
  }

  // A range left of the window puts all keys from its begin on in use. The whole block looks for those.
  DEVICE void take_in_key_ranges(Claim* claims, int arrival, int prompts) {
    if (arrival >= 0) claims[arrival] = {int(threadIdx.x), keys_};
    if (!__syncthreads_or(first_key_ > 0)) return;
    NO_UNROLL
    for (int i = 0; i < prompts; ++i) {
      const attention::Sequence sequence = attention::sequence_at(params_.problem, claims[i].request);
      const attention::KeySpan hull =
          attention::hull_of_key_ranges(params_.problem, sequence, threadIdx.x, sequence.q_len, blockDim.x);
      const int first = __reduce_min_sync(~0u, uint32_t(hull.first));
      if (threadIdx.x % 32 == 0) atomicMax(&claims[i].keys, sequence.kv_len - first);
    }
    __syncthreads();
    if (arrival < 0) return;
    first_key_ -= claims[arrival].keys - keys_;
    keys_ = claims[arrival].keys;
  }

  // Of one multiprocessor, for all heads. The pass over the cache itself has no decoding beside it.
  DEVICE float gain_ns(Request request, DecodeTime decoding) const {
    constexpr float kLostOverlap = .3f;
    const auto time_of = [&](const Worker& worker) {
      return worker.step_ns * worker.load_of(request, params_.kv_heads, params_.lengths).work();
    };
    const float direct = time_of(params_.workers[0]), staged = time_of(params_.workers[1]);
    const float copying = staging_.row_ns * keys_ * params_.kv_heads;
    return direct + lesser(kLostOverlap * direct, decoding.on_one_multiprocessor) - staged - copying;
  }

  // The staged heads are laid end to end, and each goes to the pass in which it starts.
  DEVICE void find_rows(const Claim* claims, int count) {
    int64_t all_keys = 0, keys_before = 0;
    int most_keys = 0;
    NO_UNROLL
    for (int i = 0; i < count; ++i) {
      all_keys += claims[i].keys;
      keys_before += claims[i].request < threadIdx.x ? claims[i].keys : 0;
      most_keys = greater(most_keys, claims[i].keys);
    }
    pass_rows_ = staging_.rows - (all_keys * params_.kv_heads <= staging_.rows ? 0 : most_keys) + 1;
    first_row_ = int(lesser<int64_t>(keys_before * params_.kv_heads, kMostStagedPasses * pass_rows_));
  }

  // Of this request's heads, those in the first `passes` that are filled.
  DEVICE int heads_within(int passes) const {
    const int rows = passes * pass_rows_ - first_row_;
    return rows > 0 ? lesser<uint32_t>(ceil_div<uint32_t>(rows, greater(keys_, 1)), params_.kv_heads) : 0;
  }

  const PlannerParams& params_;
  const Staging& staging_;
  bool is_staged_ = false;
  int first_key_ = 0, keys_ = 0;  // that its queries see
  int first_row_ = 0;             // of its first head, counted through all passes
  int pass_rows_ = 0;             // within which a pass's heads start
};

}  // namespace attngen::agenda
