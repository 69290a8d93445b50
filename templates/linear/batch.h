// A call's requests with their rows and slots, from tensors that may hold anything.
#pragma once

#include "device/alarm.h"
#include "device/ragged.h"
#include "linear/elements.h"

namespace attngen::linear {

constexpr int kNoSlot = -1;

// As attngen_linear_batch, checked.
struct Batch {
  Indices offsets, lengths, slots, read_slots, draft_slots, accepted, parents;
  Indices checkpoint_slots, checkpoint_offsets;
  const uint8_t* has_initial_state;
  int64_t has_initial_stride;
  int requests, tokens;  // tokens: of all if ragged, else of each
  int drafts, checkpoints;
  int read_pool, write_pool;  // their slots
  int pad_slot;
  bool reads, writes;      // whether there is such a pool
  bool reads_second_pool;  // initial_state
  bool names_slots;        // so that a request without tokens is padding
  bool clears_out;

  HOST_DEVICE bool is_padding(int64_t slot) const { return slot == kNoSlot || slot == pad_slot; }
  // Of a request that is not bad.
  HOST_DEVICE int slot_in(const Indices& table, int request, int column) const {
    const int64_t slot = table.at(request, column);
    return is_padding(slot) ? kNoSlot : int(slot);
  }
  HOST_DEVICE int parent_of(int request, int token) const {
    return parents.data && token ? int(parents.at(request, token)) : token - 1;
  }
  HOST_DEVICE bool starts_from_zeros(int request) const {
    return !reads || (has_initial_state && !has_initial_state[request * has_initial_stride]);
  }
  HOST_DEVICE RaggedRows rows_of(int request) const {
    return offsets.data ? RaggedRows::of(offsets, request, requests, tokens)
                        : RaggedRows{0, tokens, false, 0};
  }
  // If so, `state` holds nothing of the caller's, and a bad request's slot gets NaN.
  HOST_DEVICE bool state_is_result() const {
    return writes && !slots.data && !draft_slots.data && (reads_second_pool || !reads);
  }
};

// Its tokens are (index, first + t) of any tensor, since a ragged one has an outer stride of 0.
struct Request {
  int index, first, rows;
  int length = 0;                                 // how many of its rows are real
  int read_slot = kNoSlot, write_slot = kNoSlot;  // with draft_slots, there is no one write_slot
  bool is_bad = false;                            // its rows get NaN, and none of its slots may be used

  // Reports every bad value but an `accepted` without draft_slots, whose range is the operation's own.
  HOST_DEVICE Request(const Batch& batch, int index, const Alarm& alarm) : index(index) {
    const RaggedRows span = batch.rows_of(index);
    first = span.first, rows = length = span.count;
    if (span.is_bad) refuse(alarm, Demand::linear_cu_seqlens, span.bad_offset);
    if (batch.lengths.data && rows) length = greater(batch.lengths[index], 0);
    if (length > rows) refuse(alarm, Demand::linear_seq_lens, batch.lengths.at(index));
    if (is_bad || (!length && batch.names_slots)) return;
    find_write_slots(batch, alarm);
    if (!is_bad && !batch.starts_from_zeros(index)) find_read_slot(batch, alarm);
  }

  HOST_DEVICE void refuse(const Alarm& alarm, Demand demand, int64_t value) {
    if (!is_bad) alarm.raise(demand, index, value);
    is_bad = true;
  }

 private:
  HOST_DEVICE int checked(const Batch& batch, int64_t slot, int pool, const Alarm& alarm, Demand demand) {
    if (batch.is_padding(slot)) return kNoSlot;
    if (slot < 0 || slot >= pool) refuse(alarm, demand, slot);
    return int(slot);
  }

  HOST_DEVICE void find_write_slots(const Batch& batch, const Alarm& alarm) {
    if (batch.draft_slots.data) return check_drafts(batch, alarm);
    if (batch.writes) write_slot = index;
    if (batch.slots.data)
      write_slot = checked(batch, batch.slots.at(index), batch.write_pool, alarm, Demand::linear_slots);
    int64_t passed = 0;
    NO_UNROLL
    for (int column = 0; column < batch.checkpoints; ++column) {
      const int64_t slot = batch.checkpoint_slots.at(index, column);
      if (checked(batch, slot, batch.write_pool, alarm, Demand::linear_checkpoint_slots) == kNoSlot) continue;
      const int64_t offset = batch.checkpoint_offsets.at(index, column);
      if (offset <= passed || offset > length) refuse(alarm, Demand::linear_checkpoint_offsets, offset);
      passed = offset;
    }
  }

  HOST_DEVICE void check_drafts(const Batch& batch, const Alarm& alarm) {
    if (length > batch.drafts) return refuse(alarm, Demand::linear_drafts, length);
    NO_UNROLL
    for (int token = 0; token < length; ++token) {
      checked(batch, batch.draft_slots.at(index, token), batch.write_pool, alarm, Demand::linear_draft_slots);
      const int64_t parent = batch.parents.data && token ? batch.parents.at(index, token) : token - 1;
      if (parent == token - 1) continue;
      if (parent < 0 || parent >= token || batch.is_padding(batch.draft_slots.at(index, int(parent))))
        refuse(alarm, Demand::linear_parents, parent);
    }
  }

  HOST_DEVICE void find_read_slot(const Batch& batch, const Alarm& alarm) {
    if (batch.read_slots.data) {
      read_slot =
          checked(batch, batch.read_slots.at(index), batch.read_pool, alarm, Demand::linear_read_slots);
    } else if (batch.reads_second_pool) {
      read_slot = index;
    } else if (batch.draft_slots.data) {
      const int64_t accepted = batch.accepted.data ? batch.accepted.at(index) : 1;
      if (accepted < 1 || accepted > batch.drafts) return refuse(alarm, Demand::linear_accepted, accepted);
      read_slot = checked(batch, batch.draft_slots.at(index, int(accepted - 1)), batch.read_pool, alarm,
                          Demand::linear_draft_slots);
    } else {
      read_slot = write_slot;
    }
  }
};

// One that is in use, of a request that is not bad. After the last comes one that no token reaches.
struct Checkpoint {
  int column, offset, slot;

  HOST_DEVICE static Checkpoint first_after(const Batch& batch, int request, int tokens, int column = 0) {
    NO_UNROLL
    for (; column < batch.checkpoints; ++column) {
      const int slot = batch.slot_in(batch.checkpoint_slots, request, column);
      const int offset = int(batch.checkpoint_offsets.at(request, column));
      if (slot != kNoSlot && offset > tokens) return {column, offset, slot};
    }
    return {column, INT32_MAX, kNoSlot};
  }
  HOST_DEVICE Checkpoint next(const Batch& batch, int request) const {
    return first_after(batch, request, offset, column + 1);
  }
};

}  // namespace attngen::linear
