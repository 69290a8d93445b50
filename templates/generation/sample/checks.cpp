#include "generation/sample/checks.h"

#include <climits>

#include "host/driver.h"

namespace attngen::sample {

Logits logits_of(const Tensor& tensor, int vocab) {
  constexpr int kMostTokens = 1 << 30;
  require(vocab > 0, tensor.name(), " must have a vocab of at least 1, got ", vocab);
  require(vocab <= kMostTokens, tensor.name(), " must have a vocab of at most 2^30, got ", vocab, kLimit);
  require(vocab <= tensor.size(1), tensor.name(), " must have at least ", vocab, " columns, got ",
          tensor.size(1));
  const Format format = tensor.dtype() == ATTNGEN_FP32   ? Format::fp32
                        : tensor.dtype() == ATTNGEN_FP16 ? Format::fp16
                                                         : Format::bf16;
  const int lane_bytes = kLaneTokens * tensor.element_bytes();
  const bool aligned =
      vocab % kLaneTokens == 0 && (uintptr_t(tensor.data()) | tensor.byte_stride(0)) % lane_bytes == 0;
  const Logits logits{tensor.data(), tensor.byte_stride(0),
                      vocab,         format,
                      aligned,       Divisor::of(ceil_div(vocab, kSegmentTokens))};
  require(int64_t{tensor.size(0)} * logits.segments.value <= INT_MAX, tensor.name(),
          " is too large for one call, got ", tensor.shape(), kLimit);
  return logits;
}

unsigned streaming_blocks(const Logits& logits, int rows) { return rows * logits.segments.value; }

void launch_both(const Kernel& kernel, const char* suffix, const Logits& logits, int rows,
                 const void* problem, const Call& call, const char* choice_suffix, unsigned row_blocks) {
  driver::launch(kernel, {streaming_blocks(logits, rows), kStreamThreads, 0, suffix}, problem, call);
  driver::launch(
      kernel, {rows * row_blocks, kChoiceThreads, 0, choice_suffix, /*overlaps_previous=*/true, row_blocks},
      problem, call);
}

}  // namespace attngen::sample
