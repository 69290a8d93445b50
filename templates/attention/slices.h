// A V that is wider than a kernel's is attended a slice of its channels at a time.
#pragma once

#include "attention/problem.h"
#include "host/call.h"

namespace attngen::attention {

// The problem for at most `width` channels of V, from `first_channel` on.
inline Problem slice_of(Problem problem, int first_channel, int width) {
  // Moves past channels of which 16 take `bytes`.
  const auto skip = [&](Rows& rows, int bytes) { rows.data += rows.data ? first_channel / 16 * bytes : 0; };
  skip(problem.v, problem.kv_dtype == KvDtype::same ? 32 : problem.kv_dtype == KvDtype::nvfp4 ? 8 : 16);
  skip(problem.v_block_scales, 1);
  const OutputFormat format = problem.output_format;
  const int out_bytes = format == OutputFormat::same ? 32 : format == OutputFormat::nvfp4 ? 8 : 16;
  skip(problem.out, out_bytes);
  skip(problem.out_block_scales, 1);
  problem.head_dim.v = lesser(problem.head_dim.v - first_channel, width);
  if (Divisor& words = problem.unused_rows.out_words; words.value)
    words = Divisor::of(problem.head_dim.v * out_bytes / (16 * 8));
  return problem;
}

inline Problem for_launch(const Problem& problem, int first_channel, int width, const Call& call) {
  Problem slice = slice_of(problem, first_channel, width);
  slice.alarm = call.alarm;
  return slice;
}

template <class Launch, class... More>
void run_slices(const Launch& launch, const Problem& problem, const Call& call, const More&... more) {
  const int width = launch.kernel().tiles.dim_v;
  for (int channel = 0; channel < problem.head_dim.v; channel += width)
    launch.run(for_launch(problem, channel, width, call), call, more...);
}

}  // namespace attngen::attention
