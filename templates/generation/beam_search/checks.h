#pragma once

#include "attngen/beam_search.h"
#include "generation/beam_search/problem.h"
#include "host/tensor.h"

namespace attngen::beam_search {

Step check_step(const attngen_beam_step_params& params, const TensorReader& reader);
Gather check_gather(const attngen_gather_beams_params& params, const TensorReader& reader);
Trace check_trace(const attngen_trace_beams_params& params, const TensorReader& reader);
WordCollection check_words(const attngen_collect_words_params& params, const TensorReader& reader);

}  // namespace attngen::beam_search
