// The values of the spec's axes, spelled as in a spec, and how a kernel's configuration holds them.
#pragma once

#include "device/macros.h"

namespace attngen {

// The 8-bit types are attention's alone. With int8, V is FP8.
enum class Dtype { fp16, bf16, fp8, int8 };
enum class KvDtype {
  same,
  fp8,
  int8,
  nvfp4,
  packed,     // latent rows of 656 bytes
  packed_v4,  // of 584
  packed_v41  // of 528 or 288
};
enum class Layout { packed_qkv, contiguous_q_kv, q_paged_kv, separate_q_k_v };
enum class Mask { full, causal, window };
enum class IndexFormat { fp8, fp4 };
enum class Mixer { gdn, kda, mamba2 };

struct HeadDim {
  int qk, v;
};

HOST_DEVICE constexpr bool is_8_bit(Dtype dtype) { return dtype == Dtype::fp8 || dtype == Dtype::int8; }

// A yes-or-no axis as one kernel sees it.
enum class Option { off, on, runtime };

HOST_DEVICE constexpr bool enabled(Option option, bool asked) {
  return option == Option::on || (option == Option::runtime && asked);
}

}  // namespace attngen
