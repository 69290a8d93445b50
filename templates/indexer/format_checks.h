// Checks on quantised tensors and caches, which the indexer's operations share.
#pragma once

#include "host/tensor.h"
#include "indexer/format.h"

namespace attngen::indexer {

struct RowFormat {
  IndexFormat format;
  int dim;

  int bytes() const { return bytes_of(format, dim); }
};

// Refuses a head size that no kernel takes.
int check_dim(const Tensor& tensor, int64_t dim, bool is_fp8);

// `values` has at least one axis. `scales` may be absent.
RowFormat check_quantized(const Tensor& values, const Tensor& scales);

// The first `axes` axes, from one to three, as the first of (outer, token, head).
Rows leading_rows(const Tensor& tensor, int axes);

// Told by the size of a slot. One that fits neither format counts as FP8, for check_cache to refuse.
IndexFormat format_in(const Tensor& cache, int dim);

// The cache's rows by (page, offset).
Quantized check_cache(const Tensor& cache, RowFormat row);

}  // namespace attngen::indexer
