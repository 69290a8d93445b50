// Rows of the result that no token gives.
#pragma once

#include "device/chunk.h"
#include "linear/step/params.h"
#include "linear/unused_rows.cuh"

namespace attngen::linear::step {

// The whole warp calls this. All ones are NaN in either dtype.
DEVICE void fill_row(const Problem& problem, int request, int row, int head, uint32_t bits) {
  auto* chunks = reinterpret_cast<Chunk*>(problem.out.at(request, row, head));
  NO_UNROLL
  for (int i = ptx::lane(); i < problem.value_dim / Chunk::kChannels; i += kWarpLanes)
    chunks[i] = {{bits, bits, bits, bits}};
}

DEVICE void clear_unused_rows(const Params& params, int clearer) {
  const Problem& problem = params.problem;
  for_rows_of_no_request(problem.batch, clearer, params.clearers, [&](int row) {
    NO_UNROLL
    for (int head = 0; head < problem.heads; ++head) fill_row(problem, 0, row, head, 0);
  });
}

}  // namespace attngen::linear::step
