#pragma once

#include "generated/arguments/decoder.h"
#include "generation/decoder/problem.h"

namespace attngen::decoder {

WordLists word_lists(const Tensor& words);

ProcessProblem check_process(const declared::ProcessLogits& in);

// Leaves out what lies in the workspace.
StepProblem check_step(const declared::DecoderStep& in);

}  // namespace attngen::decoder
