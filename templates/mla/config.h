// The constants that a kernel of latent attention is compiled for. `Spec` holds the plan's values.
#pragma once

#include "device/options.h"

namespace attngen::mla {

template <class Spec>
struct Config {
  static constexpr Dtype kDtype = Spec::dtype;         // of Q and the output, and of both products' operands
  static constexpr KvDtype kKvDtype = Spec::kv_dtype;  // of the cache; FP8 is widened in shared memory
  static constexpr int kLatentDim = Spec::latent_dim;  // the first channels of Q and K, and all those of V
  static constexpr int kRopeDim = Spec::rope_dim;      // the other channels of Q and K; may be 0
  static constexpr bool kHasV4Rows = kKvDtype == KvDtype::packed_v4 || kKvDtype == KvDtype::packed_v41;
  static constexpr int kKeyStages = Spec::key_stages;  // as many as shared memory holds
};

}  // namespace attngen::mla
