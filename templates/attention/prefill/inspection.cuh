#pragma once

#include "attention/parts/bad_values.cuh"
#include "attention/parts/unused_rows.cuh"

namespace attngen::prefill {

// In one of a call's launches, a warp of every block calls this while another finds the block's first tile.
template <class Config>
DEVICE void inspect_batch(const attention::Problem& problem) {
  NO_UNROLL
  for (int request = blockIdx.x; request < problem.batch; request += gridDim.x)
    attention::report_lengths_and_scales(problem, request);
  attention::sweep_unused_rows<Config>(problem);
}

}  // namespace attngen::prefill
