#pragma once

#include "attngen/decoder.h"
#include "generation/decoder/problem.h"
#include "host/tensor.h"

namespace attngen::decoder {

WordLists word_lists(const Tensor& words, int slots);

ProcessProblem check_process(const attngen_process_logits_params& params, const TensorReader& reader);

// Leaves out what lies in the workspace.
StepProblem check_step(const attngen_decoder_step_params& params, const TensorReader& reader);

}  // namespace attngen::decoder
