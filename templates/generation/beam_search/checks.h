#pragma once

#include "generated/arguments/beam_search.h"
#include "generation/beam_search/problem.h"

namespace attngen::beam_search {

Step check_step(const declared::BeamStep& in);
Gather check_gather(const declared::GatherBeams& in);
Trace check_trace(const declared::TraceBeams& in);
WordCollection check_words(const declared::CollectWords& in);

}  // namespace attngen::beam_search
