// What the kernels for shared prefixes are launched with.
#pragma once

#include "attention/problem.h"
#include "attention/shared/groups.h"
#include "attention/shared/members.h"

namespace attngen::shared {

struct FindParams {
  IndexTable page_table;
  const int32_t* kv_lens;
  int batch, width;  // of the table
  Divisor page_size;
  int32_t* claims;
  int64_t claim_stride;
};

struct GatherParams {
  Member* members;
  Origin* origins;
  // The groups as ragged sequences, each in the place of its first request.
  int32_t *cu_seqlens_q, *kv_lens;
  char* q;
  Divisor row_chunks;  // of 16 bytes, in a head of q

  int decoded_tokens;
  int most_tokens, most_strip_tiles;  // of all groups together
  Divisor tile_tokens;
  int fewest_saved_keys;  // that repay the further work
  attention::Problem problem;
};

}  // namespace attngen::shared
