// The third launch of a step, a block for each request: picks the next beams and hypotheses among the
// proposals. It updates all that a sequence has one of, and leaves a Decision for the tokens to follow.
#pragma once

#include "generation/beam_search/block.cuh"
#include "generation/beam_search/inspect.cuh"

namespace attngen::beam_search {

class Chooser {
 public:
  // Thread i looks after beam i and hypothesis i.
  struct Shared {
    TopK top_k;
    SortKey best_of_all[kMaxBeams];   // candidates, in order
    SortKey best_running[kMaxBeams];  // likewise, of those that do not end
    float cum_log_probs[kMaxBeams];
    int lengths[kMaxBeams];
    bool was_finished[kMaxBeams];
    float scores[kMaxBeams];      // of the hypotheses
    float end_scores[kMaxBeams];  // of best_of_all; NaN for one that does not end
    SortKey admitted[kMaxBeams];  // the candidate that becomes each hypothesis, if any
    bool is_done;
  };

  DEVICE Chooser(const Step& step, Shared& shared)
      : step_(step),
        state_(step.state),
        shared_(shared),
        row_(blockIdx.x),
        slot_(step.slot_of(row_)),
        own_(threadIdx.x),
        has_beam_(own_ < state_.width),
        proposals_(step.proposals + int64_t{row_} * state_.width * step.proposal_count),
        decision_(step.decisions[row_]) {}

  DEVICE void run() {
    const Verdict verdict = decision_.verdict;
    if (slot_ < 0 || !read_beams(verdict)) return skip_step(verdict);
    sort_candidates();
    if (state_.hypotheses.tokens) update_hypotheses();
    if (own_ == 0) decision_.position = position_;
    if (has_beam_) extend_beam();
  }

 private:
  DEVICE void skip_step(Verdict verdict) {
    if (own_ == 0) decision_.position = -1;
    if (verdict == Verdict::bad_request) mark_bad(step_.finished, slot_, state_.width);
    if (!has_beam_) return;
    if (verdict != Verdict::good) return publish(kNoToken, -1);
    publish(state_.slots ? state_.pad_tokens(greater(slot_, 0)) : 0, own_);
  }

  // Returns whether the request takes a step.
  DEVICE bool read_beams(Verdict verdict) {
    const int finished = has_beam_ ? step_.finished(slot_, own_) : kDone;
    if (!__syncthreads_or(!finished) || __syncthreads_or(finished & kSkip) || state_.is_done(slot_) ||
        verdict != Verdict::good)
      return false;
    if (has_beam_) {
      shared_.cum_log_probs[own_] = state_.beams.cum_log_probs(slot_, own_);
      shared_.lengths[own_] = state_.length(state_.beams, slot_, own_);
      shared_.was_finished[own_] = finished;
    }
    const bool is_invalid =
        __syncthreads_or(has_beam_ && proposals_[own_ * step_.proposal_count].finished & kInvalid);
    for (int beam = 0; beam < state_.width; ++beam) position_ = greater(position_, shared_.lengths[beam]);
    if (!is_invalid && position_ < step_.limit(slot_)) return true;
    if (has_beam_) step_.finished(slot_, own_) = finished | (is_invalid ? kInvalid | kDone : kLength);
    return false;
  }

  DEVICE int parent_of(SortKey candidate) const { return index_of(candidate) / step_.proposal_count; }
  DEVICE const Proposal& proposal_of(SortKey candidate) const { return proposals_[index_of(candidate)]; }
  DEVICE float cum_log_prob_of(SortKey candidate) const {
    return shared_.cum_log_probs[parent_of(candidate)] + proposal_of(candidate).log_prob;
  }
  DEVICE bool ends(const Proposal& proposal) const {
    return state_.hypotheses.tokens && proposal.finished & (step_.trtllm_rules ? kEndToken : kDone);
  }

  // A candidate is a beam's proposal. They are sorted by  cum_log_prob + log_prob + diversity_rate * beam.
  DEVICE void sort_candidates() {
    const float diversity_rate = step_.diversity_rate.at_or(slot_, 0);
    NO_UNROLL
    for (int with_ends = 0; with_ends <= bool(state_.hypotheses.tokens); ++with_ends) {
      const auto key_at = [&](int i) {
        const int beam = i / step_.proposal_count;
        const float value =
            shared_.cum_log_probs[beam] + proposals_[i].log_prob + __fmul_rn(diversity_rate, beam);
        return with_ends || !ends(proposals_[i]) ? key_of(value, i) : kNoKey;
      };
      shared_.top_k.find_among(state_.width, with_ends ? shared_.best_of_all : shared_.best_running,
                               state_.width * step_.proposal_count, key_at);
    }
  }

  DEVICE void update_hypotheses() {
    const int count = state_.hypothesis_count(slot_);
    const float divisor = state_.length_divisor(slot_, position_ + 1);
    if (has_beam_) {
      const SortKey candidate = shared_.best_of_all[own_];
      shared_.end_scores[own_] =
          candidate != kNoKey && ends(proposal_of(candidate)) ? value_of(candidate) / divisor : NAN;
      shared_.scores[own_] = own_ < count ? state_.hypothesis_scores(slot_, own_) : INFINITY;
      shared_.admitted[own_] = kNoKey;
    }
    __syncthreads();
    if (own_ == 0) admit_hypotheses(count, divisor);
    __syncthreads();
    is_done_ = shared_.is_done;
    if (!has_beam_) return;

    const SortKey admitted = shared_.admitted[own_];
    decision_.hypotheses[own_].parent = -1;
    if (admitted == kNoKey) return;
    decision_.hypotheses[own_] = {parent_of(admitted), proposal_of(admitted).token,
                                  proposal_of(admitted).log_prob};
    state_.hypotheses.lengths(slot_, own_) = position_ + !step_.trtllm_rules;
    state_.hypotheses.cum_log_probs(slot_, own_) = cum_log_prob_of(admitted);
    state_.hypothesis_scores(slot_, own_) = shared_.scores[own_];
  }

  DEVICE int worst_hypothesis() const {
    int worst = 0;
    for (int i = 1; i < state_.width; ++i)
      if (shared_.scores[i] < shared_.scores[worst]) worst = i;
    return worst;
  }

  // One thread. Each of the best candidates that ends takes a free place, or that of a worse hypothesis.
  DEVICE void admit_hypotheses(int count, float divisor) {
    for (int i = 0; i < state_.width; ++i) {
      const float score = shared_.end_scores[i];
      if (isnan(score)) continue;
      const bool is_full = count == state_.width;
      const int place = is_full ? worst_hypothesis() : count++;
      if (is_full && score < shared_.scores[place]) break;  // the later ones score no better
      shared_.scores[place] = score;
      shared_.admitted[place] = shared_.best_of_all[i];
    }
    const float worst = shared_.scores[worst_hypothesis()];
    shared_.is_done =
        shared_.best_running[0] == kNoKey || (count == state_.width && stops_early(worst, divisor));
    state_.hypothesis_counts(slot_) = count;
    state_.done(slot_) = shared_.is_done;
    if (step_.worst_scores && count) step_.worst_scores(slot_) = worst;
  }

  DEVICE bool stops_early(float worst, float divisor) const {
    const int mode = step_.early_stopping.at_or(slot_, 0);
    if (mode == 1) return true;
    if (mode != 0 && state_.length_penalty.at_or(slot_, 0) > 0)
      divisor = state_.length_divisor(slot_, step_.trtllm_rules ? state_.max_length : step_.limit(slot_));
    return worst >= value_of(step_.trtllm_rules ? shared_.best_of_all[0] : shared_.best_running[0]) / divisor;
  }

  DEVICE void extend_beam() {
    // Without a candidate, the beam is padded and can never be chosen again.
    const SortKey candidate = shared_.best_running[own_];
    const bool exists = candidate != kNoKey;
    const int parent = exists ? parent_of(candidate) : own_;
    const Proposal next = exists ? proposal_of(candidate) : Proposal{state_.pad_tokens(slot_), 0, kEndToken};
    state_.beams.cum_log_probs(slot_, own_) = exists ? cum_log_prob_of(candidate) : -INFINITY;
    state_.beams.lengths(slot_, own_) =
        exists && shared_.was_finished[parent] ? shared_.lengths[parent] : position_ + 1;
    step_.finished(slot_, own_) = is_done_ ? kDone : next.finished;
    decision_.beams[own_] = {parent, next.token, next.log_prob};
    publish(next.token, parent);
    if (step_.tree_tokens) step_.tree_tokens(slot_, own_, position_) = next.token;
    if (step_.tree_parents) step_.tree_parents(slot_, own_, position_) = parent;
    if (step_.tree_log_probs) step_.tree_log_probs(slot_, own_, position_) = next.log_prob;
  }

  DEVICE void publish(int token, int parent) const {
    step_.out(row_, own_) = token;
    if (step_.parents) step_.parents(row_, own_) = parent;
  }

  const Step& step_;
  const State& state_;
  Shared& shared_;
  const int row_, slot_, own_;
  const bool has_beam_;
  const Proposal* proposals_;
  Decision& decision_;
  int position_ = 0;
  bool is_done_ = false;
};

DEVICE void choose(const Step& step) {
  __shared__ Chooser::Shared shared;
  Chooser(step, shared).run();
}

}  // namespace attngen::beam_search
