// One thread's channels of one request.
#pragma once

#include <cmath>

#include "linear/conv/window.cuh"

namespace attngen::linear::conv {

// The inputs of up to kBurst tokens of a packed x.
struct Burst {
  Pairs inputs[kBurst];
};

class Strand {
 public:
  DEVICE Strand(const Problem& problem, int index, int channel, unsigned present)
      : problem_(problem),
        request_(problem.batch, index, problem.alarm),
        channel_(channel),
        present_(present) {
    if (problem.keeps_drafts && !request_.is_bad) check_drafts();
    if (request_.is_bad) request_.length = 0;
    x_ = problem.x.address(index, request_.first, channel);
    out_ = problem.out.address(index, request_.first, channel);
  }

  DEVICE const Request& request() const { return request_; }

  DEVICE Window initial_state() const {
    if (request_.is_bad || request_.read_slot == kNoSlot) return Window::all(request_.is_bad ? NAN : 0);
    const char* address = problem_.source.address(request_.read_slot, first_column_, channel_);
    return Window::load(problem_.source, address, problem_.width, present_);
  }

  DEVICE void store_states(const Window& initial) const {
    const Batch& batch = problem_.batch;
    const bool is_in_use = !request_.is_bad && (request_.length || !batch.names_slots);
    if (!is_in_use && !(request_.is_bad && batch.state_is_result())) return;
    const int own_slot = request_.is_bad ? request_.index : request_.write_slot;
    const int listed = !is_in_use ? 0 : batch.draft_slots.data ? request_.length : batch.checkpoints;
    NO_UNROLL
    for (int column = 0; column <= listed; ++column) {
      int slot = own_slot, token = (problem_.keeps_drafts ? lesser(request_.length, 1) : request_.length) - 1;
      if (column < listed && batch.draft_slots.data) {
        slot = batch.slot_in(batch.draft_slots, request_.index, column), token = column;
      } else if (column < listed) {
        slot = batch.slot_in(batch.checkpoint_slots, request_.index, column);
        token = int(batch.checkpoint_offsets.at(request_.index, column) - 1);
      }
      if (slot == kNoSlot) continue;
      char* address = problem_.state.address(slot, 0, channel_);
      window_after(token, initial).store(problem_.state, address, problem_.width, present_);
    }
    if (!problem_.keeps_drafts || own_slot == kNoSlot) return;
    NO_UNROLL
    for (int token = 1; token < request_.length; ++token) {
      char* address = problem_.state.address(own_slot, problem_.width - 2 + token, channel_);
      input(token).store(problem_.state, address, present_);
    }
  }

  DEVICE Burst fetch_burst(int token, int end) const {
    Burst burst{};
    const char* address = x_ + token * problem_.x.strides[1];
    UNROLL
    for (int i = 0; i < kBurst; ++i, address += problem_.x.strides[1]) {
      if (token + i < end) burst.inputs[i] = *reinterpret_cast<const Pairs*>(address);
    }
    return burst;
  }

  // For a packed x and out, and no tree. `window` is what precedes `token`, and `burst` starts there. Tokens
  // before `begin` only fill the window.
  DEVICE void convolve_bursts(const Filter& filter, Window window, Burst burst, int token, int begin,
                              int end) const {
    const Real dtype = problem_.x.dtype;
    char* address = out_ + token * problem_.out.strides[1];
    NO_UNROLL
    for (;; burst = fetch_burst(token, end)) {
      UNROLL
      for (int i = 0; i < kBurst; ++i, ++token, address += problem_.out.strides[1]) {
        if (token >= end) return;
        const Bundle newest = Bundle::from(dtype, burst.inputs[i]);
        if (i >= kHistory || token >= begin)
          *reinterpret_cast<Pairs*>(address) = filter.apply(problem_, window, newest).to_pairs(dtype);
        window.push(newest);
      }
    }
  }

  // For any strides, and for trees.
  DEVICE void convolve_singly(const Filter& filter, const Window& initial, int begin, int end) const {
    Window window = initial;
    NO_UNROLL
    for (int token = begin; token < end; ++token) {
      const int parent = parent_of(token);
      if (token == begin || parent != token - 1) window = window_after(parent, initial);
      const Bundle newest = input(token);
      store_result(token, filter.apply(problem_, window, newest));
      window.push(newest);
    }
  }

  // Rows that hold no real token.
  DEVICE void fill(int begin, int end) const {
    NO_UNROLL
    for (int token = begin; token < end; ++token) store_result(token, Bundle::all(request_.is_bad ? NAN : 0));
  }

 private:
  DEVICE void check_drafts() {
    const int spare_columns = problem_.columns - (problem_.width - 1);
    if (request_.write_slot != kNoSlot && request_.length - 1 > spare_columns)
      return request_.refuse(problem_.alarm, Demand::linear_conv_tokens, request_.length);
    if (!problem_.batch.accepted.data || request_.read_slot == kNoSlot) return;
    const int64_t accepted = problem_.batch.accepted.at(request_.index);
    if (accepted < 0 || accepted - 1 > spare_columns)
      return request_.refuse(problem_.alarm, Demand::linear_accepted, accepted);
    first_column_ = greater(int(accepted - 1), 0);
  }

  DEVICE Bundle input(int token) const {
    return load_bundle(problem_.x, x_ + token * problem_.x.strides[1], present_);
  }

  DEVICE void store_result(int token, const Bundle& result) const {
    result.store(problem_.out, out_ + token * problem_.out.strides[1], present_);
  }

  // Negative before the request's first token.
  DEVICE int parent_of(int token) const {
    return token < 0 ? -1 : problem_.batch.parent_of(request_.index, token);
  }

  DEVICE Window window_after(int token, Window window) const {
    int parent = parent_of(token), oldest = parent_of(parent);
    NO_UNROLL
    for (; token >= 0 || parent >= 0 || oldest >= 0; oldest = parent, parent = token, token = -1) {
      if (oldest >= 0) window.push(input(oldest));
    }
    return window;
  }

  const Problem& problem_;
  Request request_;
  const int channel_;
  const unsigned present_;
  int first_column_ = 0;  // of the state that is read
  const char* x_;
  char* out_;
};

}  // namespace attngen::linear::conv
