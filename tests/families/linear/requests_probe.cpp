// How the kernels read a batch, for tests on the host.
#include "linear/batch.h"

using namespace attngen;
using namespace attngen::linear;

// `tables` has the int64 arrays of Batch in their order, each with `columns` to a row, or null. Writes for
// each request: whether it is bad, its first row, its length, and the slots that it reads and writes.
extern "C" void read_batch(const int64_t* const* tables, const uint8_t* has_initial_state, int requests,
                           int tokens, int columns, int pool, int pad_slot, bool reads_second_pool,
                           int32_t (*found)[5]) {
  Batch batch{};
  Indices* const fields[] = {&batch.offsets,    &batch.lengths,          &batch.slots,
                             &batch.read_slots, &batch.draft_slots,      &batch.accepted,
                             &batch.parents,    &batch.checkpoint_slots, &batch.checkpoint_offsets};
  for (Indices* field : fields) *field = {*tables++, columns, 1, true};
  batch.has_initial_state = has_initial_state;
  batch.has_initial_stride = 1;
  batch.requests = requests;
  batch.tokens = tokens;
  batch.drafts = batch.draft_slots.data ? columns : 0;
  batch.checkpoints = batch.checkpoint_slots.data ? columns : 0;
  batch.read_pool = batch.write_pool = pool;
  batch.pad_slot = pad_slot;
  batch.reads = batch.writes = batch.names_slots = true;
  batch.reads_second_pool = reads_second_pool;

  Mailbox mailbox{};
  for (int index = 0; index < requests; ++index) {
    const Request request(batch, index, Alarm{&mailbox, 0});
    const int32_t facts[] = {request.is_bad, request.first, request.length, request.read_slot,
                             request.write_slot};
    memcpy(found[index], facts, sizeof facts);
  }
}
