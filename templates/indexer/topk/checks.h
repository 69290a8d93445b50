// Checks that top-k shares with the operations before and after it.
#pragma once

#include <algorithm>

#include "host/tensor.h"
#include "indexer/blocks/row_maxima.h"
#include "indexer/topk/problem.h"

namespace attngen::topk {

template <class Arguments>
Scores scores_of(const Arguments& in) {
  const attngen_dtype dtype = in.scores.dtype();
  return {in.scores.data(),
          in.scores.byte_stride(0),
          dtype == ATTNGEN_FP32   ? Format::fp32
          : dtype == ATTNGEN_BF16 ? Format::bf16
                                  : Format::fp16,
          int(in.size.rows),
          int(in.size.columns),
          in.starts.template data<int32_t>(),
          in.ends.template data<int32_t>(),
          bool(in.compressed)};
}

template <class Arguments>
key_blocks::RowMaxima maxima_of(const Arguments& in, const Tensor& out, int64_t columns) {
  const int64_t blocks = ceil_div<int64_t>(columns, in.block_size);
  require(out.size(1) == blocks, out.name(), " must have ", blocks, " blocks in a row, got ", out.size(1));
  return {out.data<float>(), out.stride(0),        Divisor::of(in.block_size),
          int(blocks),       int(in.first_blocks), int(in.last_blocks)};
}

// The table through which the rows' tokens become slots.
template <class Arguments>
Pages pages_of(const Arguments& in) {
  if (!in.page_table) return {};
  const int rows = in.size.rows, batch = in.size.batch;
  require(in.sequences || rows == 0 || (batch > 0 && rows % batch == 0),
          "page_table must have a number of rows that divides ", rows, ", or come with sequences, got ",
          batch);
  Pages pages{};
  pages.table = in.page_table.table();
  pages.sequences = in.sequences.template data<int32_t>();
  pages.batch = batch;
  pages.width = in.size.pages;
  pages.rows_per_sequence = Divisor::of(std::max(rows / std::max(batch, 1), 1));
  pages.size = Divisor::of(in.page_size);
  return pages;
}

}  // namespace attngen::topk
