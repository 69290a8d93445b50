// The constants that a kernel of latent attention is compiled for.
#pragma once

#include "device/options.h"

namespace attngen::mla {

template <Dtype dtype, KvDtype kv_dtype, int latent_dim, int rope_dim, int key_stages>
struct Config {
  static constexpr Dtype kDtype = dtype;         // of Q and the output, and of both products' operands
  static constexpr KvDtype kKvDtype = kv_dtype;  // of the cache; FP8 is widened in shared memory
  static constexpr int kLatentDim = latent_dim;  // the first channels of Q and K, and all those of V
  static constexpr int kRopeDim = rope_dim;      // the other channels of Q and K; may be 0
  static constexpr int kKeyStages = key_stages;  // as many as shared memory holds
};

}  // namespace attngen::mla
