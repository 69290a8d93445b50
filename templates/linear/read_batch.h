// From a call's checked arguments to what its kernels read.
#pragma once

#include "host/tensor.h"
#include "linear/batch.h"

namespace attngen::linear {

inline Indices indices_of(const Tensor& tensor) {
  if (!tensor) return {};
  return {tensor.data(), tensor.stride(0), tensor.ndim() > 1 ? tensor.stride(1) : 0,
          tensor.dtype() == ATTNGEN_INT64};
}

inline Real real_of(const Tensor& tensor) {
  return tensor.dtype() == ATTNGEN_FP32   ? Real::fp32
         : tensor.dtype() == ATTNGEN_BF16 ? Real::bf16
                                          : Real::fp16;
}

// A ragged tensor gets an outer axis with a stride of 0.
inline Reals reals_of(const Tensor& tensor, bool is_ragged = false) {
  if (!tensor) return {};
  Reals reals{tensor.data(), {}, real_of(tensor)};
  for (int axis = 0; axis < tensor.ndim(); ++axis) reals.strides[is_ragged + axis] = tensor.byte_stride(axis);
  return reals;
}

inline void require_own_slots(const Tensor& pool, int requests, const char* indices) {
  require(!pool || pool.size(0) == requests, pool.name(), " must have a slot for each of the ", requests,
          " requests, or come with ", indices, ", got ", pool ? pool.size(0) : 0);
}

// Of an operation that has a LinearBatch, a `state` and an `initial_state`.
template <class Arguments>
Batch batch_of(const Arguments& in) {
  Batch batch{};
  batch.offsets = indices_of(in.cu_seqlens);
  batch.lengths = indices_of(in.seq_lens);
  batch.slots = indices_of(in.slots);
  batch.read_slots = indices_of(in.read_slots);
  batch.draft_slots = indices_of(in.draft_slots);
  batch.accepted = indices_of(in.accepted);
  batch.parents = indices_of(in.parents);
  batch.checkpoint_slots = indices_of(in.checkpoint_slots);
  batch.checkpoint_offsets = indices_of(in.checkpoint_offsets);
  batch.has_initial_state = in.has_initial_state.template data<uint8_t>();
  batch.has_initial_stride = in.has_initial_state ? in.has_initial_state.stride(0) : 0;
  batch.requests = int(in.size.batch);
  batch.tokens = int(in.size.tokens);
  batch.drafts = in.draft_slots ? int(in.size.drafts) : 0;
  batch.checkpoints = in.checkpoint_slots ? int(in.size.checkpoints) : 0;
  batch.write_pool = in.state ? in.state.size(0) : 0;
  batch.read_pool = in.initial_state ? in.initial_state.size(0) : batch.write_pool;
  batch.pad_slot = in.batch.has_pad_slot ? in.pad_slot : kNoSlot;
  batch.reads = (in.state || in.initial_state) && !in.starts_from_zeros;
  batch.writes = bool(in.state);
  batch.reads_second_pool = bool(in.initial_state);
  batch.names_slots = in.slots || in.read_slots || in.draft_slots || in.checkpoint_slots || in.accepted;
  batch.clears_out = in.clears_out && in.cu_seqlens;
  if (!in.slots && !in.draft_slots) require_own_slots(in.state, batch.requests, "slots");
  if (!in.read_slots) require_own_slots(in.initial_state, batch.requests, "read_slots");
  return batch;
}

}  // namespace attngen::linear
